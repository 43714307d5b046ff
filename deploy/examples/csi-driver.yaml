# diskmoor beside another CSI driver, in place of its attacher, provisioner, resizer and snapshotter.
# See docs/reference/csi-drivers.md. Replace the two images, the driver's arguments, and its name in those of the Leases.
# The CRDs come from `diskmoor crds`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: diskmoor-csi
  namespace: kube-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: diskmoor-csi
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, list, watch, patch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # Only if classes or volumes refer to Secrets. A Role in each of their namespaces is enough.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get]
  - apiGroups: [storage.k8s.io]
    resources: [csinodes]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, volumeattributesclasses]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get, list, watch, patch]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments/status]
    verbs: [patch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotclasses]
    verbs: [list, watch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshots, volumesnapshotcontents]
    verbs: [get, list, watch, patch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotcontents/status]
    verbs: [patch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames:
      - azvolumeattachments.disk.csi.azure.com
      - azvolumes.disk.csi.azure.com
      - azdrivernodes.disk.csi.azure.com
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: diskmoor-csi
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: diskmoor-csi}
subjects:
  - {kind: ServiceAccount, name: diskmoor-csi, namespace: kube-system}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: diskmoor-csi
  namespace: kube-system
rules:
  - apiGroups: [disk.csi.azure.com]
    resources: [azvolumeattachments, azvolumes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [disk.csi.azure.com]
    resources: [azvolumeattachments/status, azvolumes/status]
    verbs: [patch]
  - apiGroups: [disk.csi.azure.com]
    resources: [azdrivernodes]
    verbs: [list, watch]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  # The driver's name, with hyphens for its dots.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames:
      - diskmoor-csi-example-com
      - external-attacher-leader-csi-example-com
      - csi-example-com
      - external-resizer-csi-example-com
      - external-snapshotter-leader-csi-example-com
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: diskmoor-csi
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: diskmoor-csi}
subjects:
  - {kind: ServiceAccount, name: diskmoor-csi, namespace: kube-system}
---
# This Lease is in kube-system wherever the driver runs. Its name has the records' namespace and the driver's name.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: diskmoor-csi-lease
  namespace: kube-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [diskmoor.kube-system.csi-example-com]
    verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: diskmoor-csi-lease
  namespace: kube-system
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: diskmoor-csi-lease}
subjects:
  - {kind: ServiceAccount, name: diskmoor-csi, namespace: kube-system}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: diskmoor-csi
  namespace: kube-system
spec:
  replicas: 2
  selector:
    matchLabels: {app: diskmoor-csi}
  template:
    metadata:
      labels: {app: diskmoor-csi}
    spec:
      serviceAccountName: diskmoor-csi
      priorityClassName: system-cluster-critical
      containers:
        - name: driver
          image: registry.example.com/csi-driver:1.0
          args: ["--endpoint=unix:///csi/csi.sock"]
          volumeMounts:
            - {name: socket, mountPath: /csi}
        - name: diskmoor
          image: registry.example.com/diskmoor:0.2.0
          args:
            - controller
            - --cloud=csi
            - --csi-address=/csi/csi.sock
            - --namespace=kube-system
            # Where the sidecars had their Leases.
            - --leader-election-namespace=kube-system
            - --http-endpoint=:8080
          readinessProbe:
            httpGet: {path: /readyz, port: 8080}
          livenessProbe:
            httpGet: {path: /healthz, port: 8080}
          securityContext:
            # The user who owns the driver's socket.
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: socket, mountPath: /csi}
      volumes:
        - {name: socket, emptyDir: {}}
