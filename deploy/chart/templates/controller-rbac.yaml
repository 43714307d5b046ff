{{- $part := list . "controller" }}
{{- $driver := replace "." "-" (include "diskmoor.driver" .) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "diskmoor.metadata" $part | nindent 2 }}
  namespace: {{ quote .Release.Namespace }}
  annotations: {{ toJson (.Values.controller.serviceAccount).annotations }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "diskmoor.metadata" $part | nindent 2 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [list, watch]
  # For failover: the taint, status.volumesInUse, and deleting the pod. For replicas: the annotations for autoscalers.
  - apiGroups: [""]
    resources: [nodes, nodes/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, delete]
  {{- if include "diskmoor.steers" . }}
  # To steer among more than 100 nodes. An admission policy allows only a nomination, and the removal of our own gate.
  - apiGroups: [""]
    resources: [pods, pods/status]
    verbs: [patch]
  {{- end }}
  # Before the cloud stops a node's VM.
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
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
  - apiGroups: [storage.k8s.io]
    resources: [csidrivers, csinodes]
    verbs: [get, list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, volumeattributesclasses]
    verbs: [list, watch]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments]
    verbs: [get, list, watch, patch, delete]
  - apiGroups: [storage.k8s.io]
    resources: [volumeattachments/status]
    verbs: [patch]
  - apiGroups: [snapshot.storage.k8s.io]
    resources: [volumesnapshotclasses]
    verbs: [list, watch]
  # A VolumeSnapshot gets a finalizer while a claim is filled from it.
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
  # Not a Role: deleting the namespace would take that away while disks still wait to be detached.
  - apiGroups: [disk.csi.azure.com]
    resources: [azvolumeattachments, azvolumes]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [disk.csi.azure.com]
    resources: [azvolumeattachments/status, azvolumes/status]
    verbs: [patch]
  - apiGroups: [disk.csi.azure.com]
    resources: [azdrivernodes]
    verbs: [get, list, watch, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "diskmoor.metadata" $part | nindent 2 }}
{{ include "diskmoor.grant" (list . "controller" "ClusterRole") }}
{{- /* One Role for each namespace. By default the first three are the same. */}}
{{- $ofSecret := eq .Values.cloud "azure" | ternary (include "diskmoor.azureSecretNamespace" .) "kube-system" }}
{{- range $namespace := list .Values.controller.leaseNamespace "kube-system" $ofSecret "kube-node-lease" | uniq }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "diskmoor.metadata" $part | nindent 2 }}
  namespace: {{ quote $namespace }}
rules:
  {{- if has $namespace (list $.Values.controller.leaseNamespace "kube-system") }}
  # RBAC cannot limit a create by name.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  {{- end }}
  {{- if eq $namespace "kube-system" }}
  # It keeps two controllers of the same records apart, wherever each has its other Leases.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames:
      - diskmoor.{{ $.Values.recordsNamespace }}.{{ lower $driver }}
    verbs: [get, update]
  {{- end }}
  {{- if eq $namespace $.Values.controller.leaseNamespace }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames:
      - diskmoor-{{ $driver }}
      - external-attacher-leader-{{ $driver }}
      - {{ quote $driver }}
      - external-resizer-{{ $driver }}
      - external-snapshotter-leader-{{ $driver }}
      {{- if eq (include "diskmoor.driver" $) "disk.csi.azure.com" }}
      - csi-azuredisk-controller
      {{- end }}
    verbs: [get, update]
  {{- end }}
  {{- if eq $namespace "kube-node-lease" }}
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch]
  {{- end }}
  {{- if and (eq $namespace $ofSecret) (eq $.Values.cloud "azure") }}
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [{{ include "diskmoor.azureSecret" $ | quote }}]
    verbs: [get]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "diskmoor.metadata" $part | nindent 2 }}
  namespace: {{ quote $namespace }}
{{ include "diskmoor.grant" (list $ "controller" "Role") }}
{{- end }}
