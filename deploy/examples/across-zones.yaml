# Three pods that prefer different zones. When a zone is lost, its pods are failed over to the others.
# See docs/guides/zones.md. Each start adds a line to /data/starts: `kubectl logs ledger-0`.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: across-zones
  annotations:
    diskmoor.io/failover: "true"
provisioner: disk.csi.azure.com
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  # Azure keeps a ZRS disk's data in three zones, and attaches it in any of them.
  skuName: Premium_ZRS
  maxShares: "2"
  maxMountReplicaCount: "1"
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ledger
spec:
  serviceName: ledger
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: ledger}
  template:
    metadata:
      labels: {app: ledger}
    spec:
      # With DoNotSchedule, a pod from a lost zone could be kept out of the zones that are left.
      # A maxSkew of 2 makes the preference weaker, so that a replica's node counts for more.
      topologySpreadConstraints:
        - topologyKey: topology.kubernetes.io/zone
          whenUnsatisfiable: ScheduleAnyway
          maxSkew: 2
          labelSelector:
            matchLabels: {app: ledger}
      containers:
        - name: ledger
          image: busybox:1.37
          command:
            - sh
            - -ec
            - |
              date >> /data/starts
              sync /data/starts
              cat /data/starts
              trap exit TERM
              sleep 2147483647 & wait
          volumeMounts:
            - {name: data, mountPath: /data}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: across-zones
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 4Gi}
