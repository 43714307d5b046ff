{{- /*
Refuses `helm uninstall` while a replica or a fence exists, since no other driver would end them.
The hook is a ConfigMap that two admission policies judge by each record. Unlike a Job, that needs no image and no
node, so a release that never started can be uninstalled, and Helm prints the reason itself.
*/ -}}
{{- $name := printf "%s-pre-delete" (include "diskmoor.name" .) }}
{{- $driver := include "diskmoor.driver" . }}
{{- $remedy := printf "Run `diskmoor handback --driver-name %s` first. To install diskmoor again instead, uninstall with --no-hooks. To keep the release, `helm rollback` it to its current revision." $driver }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "diskmoor.metadata" (list . "pre-delete") | nindent 2 }}
  namespace: {{ quote .Release.Namespace }}
  annotations:
    helm.sh/hook: pre-delete
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- range $kind := list "AzVolumeAttachment" "AzDriverNode" }}
{{- $part := list $ (printf "pre-delete-%ss" (lower $kind)) }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "diskmoor.metadata" $part | nindent 2 }}
spec:
  failurePolicy: Fail
  paramKind: {apiVersion: disk.csi.azure.com/v1beta2, kind: {{ $kind }}}
  matchConstraints:
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ quote $.Release.Namespace }}}
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE], resourceNames: [{{ $name }}]}
  {{- if eq $kind "AzVolumeAttachment" }}
  variables:
    - name: ours
      expression: params.metadata.?labels[?'diskmoor.io/driver'].orValue('disk.csi.azure.com') == '{{ $driver }}'
    # The finalizer is stored before any call to the cloud.
    - name: mayBeAttached
      expression: >-
        'disk.csi.azure.com/azvolumeattachment-finalizer' in params.metadata.?finalizers.orValue([])
        || !(params.?status.?state.orValue('Pending') in ['Pending', 'Detached'])
  validations:
    - expression: "!variables.ours || !params.?status.?fence.hasValue()"
      reason: Forbidden
      messageExpression: >-
        'AzVolumeAttachment ' + params.metadata.name + ' is being fenced, which only diskmoor can finish. {{ $remedy }}'
    - expression: >-
        !variables.ours || !variables.mayBeAttached
        || !('Replica' in [params.?spec.?role.orValue(''), params.?status.?detail.?role.orValue('')])
      reason: Forbidden
      messageExpression: >-
        'AzVolumeAttachment ' + params.metadata.name + ' is a replica, which only diskmoor can detach. {{ $remedy }}'
    - expression: >-
        !variables.ours || !variables.mayBeAttached || !params.?status.?annotation[?'diskmoor.io/direct-since'].hasValue()
      reason: Forbidden
      messageExpression: >-
        'AzVolumeAttachment ' + params.metadata.name + ' is attached directly, which only diskmoor keeps safe. {{ $remedy }}'
  {{- else }}
  validations:
    - expression: params.?spec.?fenced.orValue([]).size() == 0
      reason: Forbidden
      messageExpression: >-
        'Node ' + params.metadata.name + ' is fenced, and may still have a disk mounted that it has lost. {{ $remedy }}'
  {{- end }}
---
{{ include "diskmoor.policyBinding" $part }}
  paramRef:
    namespace: {{ quote $.Values.recordsNamespace }}
    selector: {}
    parameterNotFoundAction: Allow
{{- end }}
