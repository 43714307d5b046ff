apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: {{ quote (include "diskmoor.driver" .) }}
  labels:
    {{- include "diskmoor.labels" . | nindent 4 }}
{{- /* A CSIDriver that exists keeps its settings, such as seLinuxMount. */}}
{{- $existing := (lookup "storage.k8s.io/v1" "CSIDriver" "" (include "diskmoor.driver" .)).spec | default dict }}
spec:
  attachRequired: true
  {{- merge (omit $existing "attachRequired") (dict "podInfoOnMount" false "fsGroupPolicy" "File") | toYaml | nindent 2 }}
{{- range $name, $class := .Values.storageClasses }}
{{- if and (kindIs "map" $class) (eq ($class.cloud | default $.Values.cloud) $.Values.cloud) }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ quote $name }}
  labels:
    {{- include "diskmoor.labels" $ | nindent 4 }}
  {{- if $class.default }}
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
  {{- end }}
provisioner: {{ quote (include "diskmoor.driver" $) }}
allowVolumeExpansion: {{ ne (toString $class.allowVolumeExpansion) "false" }}
reclaimPolicy: {{ $class.reclaimPolicy | default "Delete" }}
volumeBindingMode: {{ $class.volumeBindingMode | default "WaitForFirstConsumer" }}
{{- with $class.mountOptions }}
mountOptions: {{ toJson . }}
{{- end }}
{{- with $class.parameters }}
parameters:
  {{- range $key, $value := . }}
  {{ quote $key }}: {{ kindIs "string" $value | ternary $value (toJson $value) | quote }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
