# Publishes a release for a tag such as v0.2.0. docs/internals/releasing.md describes it.
name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

env:
  IMAGE: ghcr.io/${{ github.repository }}
  HELM_VERSION: v4.2.0

jobs:
  # Fails before anything is built or pushed, if the tag, Cargo.toml and the changelog disagree.
  check:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - run: deploy/release notes --tag "$GITHUB_REF_NAME"

  archive:
    needs: check
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    # Its C library is older than the runner's, so the binary runs on more machines.
    container: rust:1.95.0-bookworm
    steps:
      - uses: actions/checkout@v5
      - uses: azure/setup-helm@v4
        with:
          version: ${{ env.HELM_VERSION }}
      - run: deploy/release archive --image "$IMAGE"
      - uses: actions/upload-artifact@v4
        with:
          name: archive-${{ matrix.runner }}
          path: target/dist/
          if-no-files-found: error

  image:
    needs: check
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v5
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - run: deploy/release image --image "$IMAGE" --push

  publish:
    needs: [archive, image]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    steps:
      - uses: actions/checkout@v5
      - uses: azure/setup-helm@v4
        with:
          version: ${{ env.HELM_VERSION }}
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ github.token }}
      - uses: actions/download-artifact@v5
        with:
          pattern: archive-*
          path: target/dist
          merge-multiple: true
      - run: deploy/release chart --image "$IMAGE"
      - run: deploy/release krew --project "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - run: deploy/release index --image "$IMAGE"
      - name: Create the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          notes=$(deploy/release notes --output "$RUNNER_TEMP")
          gh release create "$GITHUB_REF_NAME" target/dist/* --verify-tag --notes-file "$notes"
