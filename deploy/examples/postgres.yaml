# PostgreSQL with its data and its WAL on two disks. When its node is lost, the pod is failed over to the node that has
# the replicas of both. See docs/guides/protect.md. It needs a password:
#
#     kubectl create secret generic postgres --from-literal=password=PASSWORD
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: postgres
  annotations:
    diskmoor.io/failover: "true"
provisioner: disk.csi.azure.com
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
parameters:
  # In a region without ZRS, use Premium_LRS. The replicas then need a second node in the pod's zone.
  skuName: Premium_ZRS
  # One share is for the pod's node, and one for the replica.
  maxShares: "2"
  maxMountReplicaCount: "1"
---
apiVersion: v1
kind: Service
metadata:
  name: postgres
spec:
  clusterIP: None
  selector: {app: postgres}
  ports:
    - {name: postgres, port: 5432}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: postgres
spec:
  serviceName: postgres
  replicas: 1
  selector:
    matchLabels: {app: postgres}
  template:
    metadata:
      labels: {app: postgres}
    spec:
      securityContext:
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        # Otherwise the kubelet visits every file at each mount, which delays a failover.
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: postgres
          image: postgres:17
          env:
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: postgres, key: password}
            # Both are subfolders, because initdb refuses a folder that has lost+found.
            - {name: PGDATA, value: /data/pgdata}
            - {name: POSTGRES_INITDB_WALDIR, value: /wal/pgwal}
          ports:
            - {name: postgres, containerPort: 5432}
          readinessProbe:
            exec:
              command: [pg_isready, --host=127.0.0.1, --username=postgres]
            periodSeconds: 2
          # A replica goes only to a node that has room for these.
          resources:
            requests: {cpu: 500m, memory: 1Gi}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: wal, mountPath: /wal}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: postgres
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 32Gi}
    - metadata:
        name: wal
      spec:
        storageClassName: postgres
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 8Gi}
