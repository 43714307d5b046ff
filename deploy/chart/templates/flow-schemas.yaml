{{- /* Kubernetes gives these priority levels to the service accounts of kube-system, and to no others. */}}
{{- $name := include "diskmoor.name" . }}
# A leader whose renewals queue behind other clients' requests loses its Leases.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  {{- include "diskmoor.metadata" (list . "leader-election") | nindent 2 }}
spec:
  priorityLevelConfiguration: {name: leader-election}
  matchingPrecedence: 200
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        - kind: ServiceAccount
          serviceAccount: {name: {{ $name }}-controller, namespace: {{ quote .Release.Namespace }}}
      resourceRules:
        - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, create, update], namespaces: ["*"]}
---
# Pods wait for the requests of the controller and of the node plugins.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  {{- include "diskmoor.metadata" (list . "workload") | nindent 2 }}
spec:
  priorityLevelConfiguration: {name: workload-high}
  matchingPrecedence: 900
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects:
        {{- range list "controller" "node" }}
        - kind: ServiceAccount
          serviceAccount: {name: {{ $name }}-{{ . }}, namespace: {{ quote $.Release.Namespace }}}
        {{- end }}
      resourceRules:
        - {apiGroups: ["*"], resources: ["*"], verbs: ["*"], namespaces: ["*"], clusterScope: true}
