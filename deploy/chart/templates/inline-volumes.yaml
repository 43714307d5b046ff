{{- $type := include "diskmoor.inTreeType" . }}
{{- if and $type (not .Values.allowInlineVolumes) }}
{{- $part := list . "inline-volumes" }}
# The controller refuses to attach an inline volume, but is not asked about a disk that the pod's node already has.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "diskmoor.metadata" $part | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      # An update cannot change a pod's volumes.
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  validations:
    - expression: "!has(object.spec.volumes) || !object.spec.volumes.exists(volume, has(volume.{{ $type }}))"
      reason: Forbidden
      message: >-
        inline {{ $type }} volumes are not allowed, since one can name anyone's disk; have an administrator create a
        PersistentVolume for the disk and use a claim, or set diskmoor's chart value allowInlineVolumes=true
---
{{ include "diskmoor.policyBinding" $part }}
{{- end }}
