image:
  # No image is published. Build one from the Dockerfile and name it here.
  repository: localhost/diskmoor
  # By default the chart's appVersion. It may end in @sha256:...
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets in the release's namespace.
  pullSecrets: []

# azure or cinder.
cloud: azure

azure:
  # The Secret that has azure.json under the key cloud-config.
  secret: azure-cloud-provider
  secretNamespace: kube-system

cinder:
  # A Secret in the release's namespace. The controller mounts it at /etc/config.
  secret: cloud-config
  # Its key that has a cloud.conf or a clouds.yaml.
  key: cloud.conf

# The CSI driver that volumes name. By default it is the cloud's own, disk.csi.azure.com or cinder.csi.openstack.org,
# whose volumes diskmoor then takes over.
driverName: ""

# Where the AzVolumes, AzVolumeAttachments and AzDriverNodes are. Uninstalling leaves it.
recordsNamespace: azure-disk-csi

# The webhook that has new pods prefer the nodes where their disks are attached.
steering: true

# Lets a pod name a disk itself, in an azureDisk or cinder volume. Whoever may create a pod can then mount any disk.
allowInlineVolumes: false

# text or json.
logFormat: text

monitoring:
  # These two need the Prometheus operator's CRDs: a PodMonitor for the controllers, and a PrometheusRule.
  podMonitor: false
  alerts: false
  # A ConfigMap with the label that Grafana's sidecar looks for.
  dashboard: false
  # For all three, such as those that your Prometheus selects by.
  labels: {}

controller:
  # Each needs a node of its own.
  replicas: 2
  # It has to be where the upstream driver has its Leases, so that the two never act at once.
  leaseNamespace: kube-system
  # For a managed identity, where pods cannot reach the instance metadata. Takes ports 8080 and 9443 of the node.
  hostNetwork: false
  workloadIdentity:
    # Sign in to Azure as this application or managed identity, with the service account's token.
    clientId: ""
  priorityClassName: system-cluster-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  # No CPU limit: a throttled leader is late to renew its Leases.
  resources:
    requests: {cpu: 20m, memory: 64Mi}
    limits: {memory: 512Mi}
  podAnnotations: {}
  podLabels: {}
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

node:
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # Of the probes, on each node's own loopback address.
  healthPort: 29613
  # Lets the plugins read Nodes, whose labels then give the zone and size where the instance metadata does not.
  readLabels: false
  priorityClassName: system-node-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  # The limit is for mkfs and fsck, whose needs grow with the disk.
  resources:
    requests: {cpu: 10m, memory: 32Mi}
    limits: {memory: 1Gi}
  podAnnotations: {}
  podLabels: {}
  extraArgs: []
  extraEnv: []
  extraVolumes: []
  extraVolumeMounts: []

# By name; null leaves one out. Beside `parameters`, each may have `default` (false), `reclaimPolicy` (Delete),
# `volumeBindingMode` (WaitForFirstConsumer), `allowVolumeExpansion` (true) and `mountOptions`.
# One that has `cloud` is made only on that cloud.
storageClasses:
  diskmoor-cinder:
    cloud: cinder
  diskmoor-standard:
    cloud: azure
    parameters:
      skuName: StandardSSD_LRS
  diskmoor-premium:
    cloud: azure
    parameters:
      skuName: Premium_LRS
