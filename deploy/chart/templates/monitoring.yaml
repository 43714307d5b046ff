{{- /* `helm upgrade --reuse-values` from a release that had no such key leaves it out. */}}
{{- $values := .Values.monitoring | default dict }}
{{- define "diskmoor.monitoringMetadata" -}}
name: {{ include "diskmoor.name" (first .) }}{{ last . }}
namespace: {{ quote (first .).Release.Namespace }}
labels:
  {{- include "diskmoor.labelsWith" (initial .) | nindent 2 }}
{{- end }}
{{- if $values.podMonitor }}
{{- range $component := list "controller" "node" }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "diskmoor.monitoringMetadata" (list $ $values.labels (print "-" $component)) | nindent 2 }}
spec:
  selector:
    {{- include "diskmoor.selector" (list $ $component) | nindent 4 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      {{- if eq $component "node" }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
      {{- end }}
{{- end }}
{{- end }}
{{- if $values.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "diskmoor.monitoringMetadata" (list . $values.labels "-alerts") | nindent 2 }}
spec:
  {{- $rules := .Files.Get "files/alerts.yaml" }}
  {{- with $values.manualUrl }}
  {{- $rules = replace "runbook_url: docs/" (printf "runbook_url: %s/docs/" (trimSuffix "/" .)) $rules }}
  {{- end }}
  {{- $rules | nindent 2 }}
{{- end }}
{{- if $values.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- $labels := merge dict ($values.labels | default dict) (dict "grafana_dashboard" "1") }}
  {{- include "diskmoor.monitoringMetadata" (list . $labels "-dashboard") | nindent 2 }}
data:
  diskmoor.json: {{ .Files.Get "files/dashboard.json" | toJson }}
{{- end }}
