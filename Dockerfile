# The image of both the controller and the node plugin. It has no emulator, and so no `demo` or `sandbox`.

ARG BUILD_IMAGE=docker.io/library/rust:1.95.0-slim-bookworm
# Its C library must be no older than that of BUILD_IMAGE. Its mkfs decides which kernels can mount a new volume.
ARG BASE_IMAGE=docker.io/library/debian:12.12-slim

FROM ${BUILD_IMAGE} AS build
ARG PROFILE=release
# The packages that decide the dependencies' features. A build that shares a target folder can match its owner's.
ARG CARGO_SELECTION="--package diskmoor"
WORKDIR /src
COPY . .
RUN cargo build --locked --profile "${PROFILE}" --no-default-features --bin diskmoor ${CARGO_SELECTION} \
    && if [ "${PROFILE}" = dev ]; then folder=debug; else folder="${PROFILE}"; fi \
    && install -s "target/${folder}/diskmoor" /diskmoor

FROM ${BASE_IMAGE}
# util-linux has blkid and blockdev.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        btrfs-progs ca-certificates e2fsprogs mount util-linux xfsprogs \
    && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb /var/cache/apt/*.bin
COPY LICENSE /usr/share/doc/diskmoor/
COPY --from=build /diskmoor /usr/local/bin/diskmoor
LABEL org.opencontainers.image.title="diskmoor" \
      org.opencontainers.image.description="A Kubernetes disk attach orchestrator" \
      org.opencontainers.image.licenses="Apache-2.0"
# No USER: the node plugin needs root, and the chart gives the controller a user of its own.
ENTRYPOINT ["/usr/local/bin/diskmoor"]
