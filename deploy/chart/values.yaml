image:
  # A released chart names the release's image. From a checkout, build one from the Dockerfile and name it here.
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
# whose volumes diskmoor then takes over. Beside the cloud's own driver, another name needs a nodePool.
driverName: ""

# For a trial beside the cloud's own driver: the nodes that are diskmoor's alone. The plugin runs only there, and
# admission policies keep each of the two drivers from attaching to the other's nodes.
nodePool:
  name: ""
  # The node label that has the pool's name.
  label: kubernetes.azure.com/agentpool

# false is direct attach: a pod asks for its disk with no VolumeAttachment, and the kubelet mounts it without waiting for its
# next status update. It can be changed under running pods, once every node's plugin is of this release.
attachRequired: true

# Where the AzVolumes, AzVolumeAttachments and AzDriverNodes are. Uninstalling leaves it.
recordsNamespace: azure-disk-csi

crds:
  # Turn it off where another release, or something else, installs them.
  install: true

# For every object, and for the pods.
commonLabels: {}

# The webhook that has new pods prefer the nodes where their disks are attached. `steering: false` also turns it off.
# A pod with the label diskmoor.io/steering: "false" is never sent to it.
steering:
  enabled: true
  # A label selector for the namespaces whose pods are sent to it. By default, all.
  namespaceSelector: {}

# Each `from` and `to` is a list of NetworkPolicy peers. An empty one means any address.
networkPolicy:
  enabled: false
  metrics:
    from: [{namespaceSelector: {}}]
  # The API server, or the pods that carry its calls, such as AKS's konnectivity agents.
  webhook:
    from: []
  apiServer:
    to: []
    ports: [443, 6443]
  cloud:
    to: []
    # By default 443, and on Cinder also 5000, 8774 and 8776.
    ports: []
  # The nodes' addresses, for the probes of failover.
  nodes:
    to: []
  # More egress rules for the controller, as for a proxy or a collector of traces.
  extraEgress: []

# Lets a pod name a disk itself, in an azureDisk or cinder volume. Whoever may create a pod can then mount any disk.
allowInlineVolumes: false

# text or json.
logFormat: text

monitoring:
  # These two need the Prometheus operator's CRDs: PodMonitors for the controllers and the plugins, and a PrometheusRule.
  podMonitor: false
  alerts: false
  # The address under which you serve the folder `docs`. It makes each alert's runbook_url a link.
  manualUrl: ""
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
  serviceAccount:
    annotations: {}
  priorityClassName: system-cluster-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - {key: CriticalAddonsOnly, operator: Exists}
    - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
  # Added to the chart's own anti-affinity, which keeps the replicas on different nodes and prefers different zones.
  affinity: {}
  # One without a labelSelector gets the controllers'.
  topologySpreadConstraints: []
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
  # Of the probes and the metrics, on each node's own loopback address.
  healthPort: 29613
  # Serves that port on all of the node's addresses, so that it can be scraped. monitoring.podMonitor does so too.
  exposeMetrics: false
  serviceAccount:
    annotations: {}
  # Lets the plugins read Nodes, whose labels then give the zone and size where the instance metadata does not.
  readLabels: false
  priorityClassName: system-node-critical
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  affinity: {}
  # Or OnDelete. There is no surge, since a node has one socket for the plugin.
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 10%}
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
# `volumeBindingMode` (WaitForFirstConsumer), `allowVolumeExpansion` (true), `mountOptions`, `annotations` and
# `allowedTopologies`. One that has `cloud` is made only on that cloud.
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
  # Each disk is also attached to a second node, in any zone, and its pod is failed over when its node is lost.
  diskmoor-failover:
    cloud: azure
    annotations:
      diskmoor.io/failover: "true"
    parameters:
      skuName: Premium_ZRS
      maxShares: "2"
      maxMountReplicaCount: "1"

# By name. They need the cluster's snapshot CRDs. Beside `parameters`, each may have `default` (false),
# `deletionPolicy` (Delete), `annotations` and `labels`.
volumeSnapshotClasses: {}
