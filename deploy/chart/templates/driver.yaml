{{- $driver := include "diskmoor.driver" . }}
{{- if and (not .Values.attachRequired) .Values.allowInlineVolumes }}
{{- fail "An inline volume is attached only through a VolumeAttachment, and attachRequired=false makes none. Give those disks PersistentVolumes and set allowInlineVolumes=false, or keep attachRequired=true." }}
{{- end }}
{{- /* A CSIDriver that exists keeps its settings, such as seLinuxMount. */}}
{{- $existing := (lookup "storage.k8s.io/v1" "CSIDriver" "" $driver).spec | default dict }}
{{- $spec := merge (omit $existing "attachRequired") (dict "podInfoOnMount" false "fsGroupPolicy" "File") }}
{{- $_ := set $spec "attachRequired" .Values.attachRequired }}
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ quote $driver }}
  labels:
    {{- include "diskmoor.labels" . | nindent 4 }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- if and $existing (ne $existing.attachRequired .Values.attachRequired) }}
---
# attachRequired cannot be edited. Helm deletes the CSIDriver before it creates this hook in its place.
apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ quote $driver }}
  labels:
    {{- include "diskmoor.labels" . | nindent 4 }}
  annotations:
    helm.sh/hook: pre-install,pre-upgrade,pre-rollback
    helm.sh/hook-weight: "1"
    helm.sh/hook-delete-policy: before-hook-creation
    meta.helm.sh/release-name: {{ quote .Release.Name }}
    meta.helm.sh/release-namespace: {{ quote .Release.Namespace }}
spec:
  {{- toYaml $spec | nindent 2 }}
{{- end }}
{{- range $name, $class := include "diskmoor.storageClasses" . | fromYaml }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "diskmoor.labels" $ | nindent 4 }}
  {{- with $class.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
{{ omit $class "annotations" | toYaml }}
{{- end }}
{{- range $name, $class := .Values.volumeSnapshotClasses }}
{{- if kindIs "map" $class }}
{{- $default := $class.default | default false | ternary (dict "snapshot.storage.kubernetes.io/is-default-class" "true") dict }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "diskmoor.labelsWith" (list $ $class.labels) | nindent 4 }}
  {{- with merge $default ($class.annotations | default dict) }}
  annotations: {{ toJson . }}
  {{- end }}
driver: {{ quote (include "diskmoor.driver" $) }}
deletionPolicy: {{ $class.deletionPolicy | default "Delete" }}
{{- if $class.parameters }}
parameters: {{ include "diskmoor.parameters" $class }}
{{- end }}
{{- end }}
{{- end }}
