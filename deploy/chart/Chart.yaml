apiVersion: v2
name: diskmoor
description: Provisions, attaches and mounts Azure disks and Cinder volumes, and never for two writers
type: application
version: 0.2.0
appVersion: 0.2.0
# From 1.30, admission policies are stable and a pod's token names its node.
kubeVersion: ">=1.30.0-0"
