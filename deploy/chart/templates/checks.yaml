{{- /*
Compares the values with the cluster, and fails before Helm has applied or stored anything. It renders no object.
`helm template` has no cluster, and makes none of these checks.

Each check takes a map. `root` is the chart's root, `installed` the settings of this release as it now runs, if it does,
and `others` those of every other release of diskmoor.
*/ -}}

{{- /* What a controller's Deployment says of its release, as YAML. */}}
{{- define "diskmoor.settingsOf" -}}
{{- $args := (first .spec.template.spec.containers).args | default list }}
release: {{ get .metadata.labels "app.kubernetes.io/instance" | quote }}
namespace: {{ quote .metadata.namespace }}
cloud: {{ include "diskmoor.flag" (list $args "cloud") | default "azure" | quote }}
driverName: {{ include "diskmoor.flag" (list $args "driver-name") | quote }}
recordsNamespace: {{ include "diskmoor.flag" (list $args "namespace") | quote }}
{{- end }}

{{- /* A volume is served only under the driver name and on the cloud that it was made for. */}}
{{- define "diskmoor.checkDriver" -}}
{{- $wanted := dict "cloud" .root.Values.cloud "driverName" (include "diskmoor.driver" .root) }}
{{- range $key, $value := $wanted }}
{{- if and $.installed (ne $value (get $.installed $key)) }}
{{- $driver := $.installed.driverName }}
{{- $inTree := get (dict "disk.csi.azure.com" "azureDisk" "cinder.csi.openstack.org" "cinder") $driver }}
{{- range (lookup "v1" "PersistentVolume" "" "").items }}
{{- if or (eq ((.spec.csi).driver | default "") $driver) (hasKey .spec $inTree) }}
{{- fail (printf "%s cannot change from %s to %s: nothing would serve PersistentVolume %s. Keep %s=%s, and install a second release for the new one." $key (get $.installed $key) $value .metadata.name $key (get $.installed $key)) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- /* Records are not moved, and a controller sees only those of its own driver and namespace. */}}
{{- define "diskmoor.checkRecords" -}}
{{- $wanted := dict "cloud" .root.Values.cloud "driverName" (include "diskmoor.driver" .root) "recordsNamespace" .root.Values.recordsNamespace }}
{{- $before := pick (.installed | default $wanted) "cloud" "driverName" "recordsNamespace" }}
{{- $changed := not (deepEqual $before $wanted) }}
{{- range $kind := list "AzVolumeAttachment" "AzVolume" }}
{{- if and (or $changed (not $.installed)) ($.root.Capabilities.APIVersions.Has (print "disk.csi.azure.com/v1beta2/" $kind)) }}
{{- range (lookup "disk.csi.azure.com/v1beta2" $kind "" "").items }}
{{- $driver := get (.metadata.labels | default dict) "diskmoor.io/driver" | default "disk.csi.azure.com" }}
{{- $record := printf "%s %s/%s" $kind .metadata.namespace .metadata.name }}
{{- /* One that was made by hand in a wrong namespace has no finalizer. */}}
{{- if .metadata.finalizers }}
{{- if and (eq $driver $wanted.driverName) (ne .metadata.namespace $wanted.recordsNamespace) }}
{{- fail (printf "recordsNamespace cannot be %s: %s is in use, and records are not moved. Set recordsNamespace=%s." $wanted.recordsNamespace $record .metadata.namespace) }}
{{- else if and $changed (eq $driver $before.driverName) (eq .metadata.namespace $before.recordsNamespace) }}
{{- fail (printf "%s is in use, and nothing would serve it after this change. Keep cloud=%s and driverName=%s." $record $before.cloud $before.driverName) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- /* Two releases share only the CRDs. */}}
{{- define "diskmoor.checkOtherReleases" -}}
{{- $values := .root.Values }}
{{- $crd := lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "azvolumeattachments.disk.csi.azure.com" }}
{{- $crdOwner := ($crd.metadata).annotations | default dict }}
{{- $installsCrds := ne (toString ($values.crds).install) "false" }}
{{- if not (or $crd $installsCrds) }}
{{- fail "crds.install is false, but the cluster has no CRD azvolumeattachments.disk.csi.azure.com. Set crds.install=true, or run `diskmoor crds | kubectl apply -f -` first." }}
{{- end }}
{{- range .others }}
{{- $other := printf "Release %s in namespace %s" .release .namespace }}
{{- if eq .driverName (include "diskmoor.driver" $.root) }}
{{- fail (printf "%s already serves driver %s. Upgrade that release, or set another driverName." $other .driverName) }}
{{- else if eq .release $.root.Release.Name }}
{{- fail (printf "%s has the same name, and so would their ClusterRoles and policies. Give this release another name." $other) }}
{{- else if eq .recordsNamespace $values.recordsNamespace }}
{{- fail (printf "%s has its records in namespace %s. Set another recordsNamespace." $other .recordsNamespace) }}
{{- else if and $installsCrds (eq .release (get $crdOwner "meta.helm.sh/release-name")) }}
{{- fail (printf "%s installs the CRDs. Set crds.install=false." $other) }}
{{- end }}
{{- end }}
{{- end }}

{{- /* A node has one socket for each driver, and one of each port. */}}
{{- define "diskmoor.checkPlugins" -}}
{{- $driver := include "diskmoor.driver" .root }}
{{- $port := .root.Values.node.healthPort | int }}
{{- $own := printf "%s/%s-node" .root.Release.Namespace (include "diskmoor.name" .root) }}
{{- range (lookup "apps/v1" "DaemonSet" "" "").items }}
{{- $name := printf "%s/%s" .metadata.namespace .metadata.name }}
{{- $pod := .spec.template.spec }}
{{- if eq $name $own }}
{{- else if eq (get (.metadata.labels | default dict) "app.kubernetes.io/name") "diskmoor" }}
{{- if hasSuffix (printf ":%d" $port) (include "diskmoor.flag" (list (first $pod.containers).args "http-endpoint")) }}
{{- fail (printf "DaemonSet %s has port %d of the nodes. Set another node.healthPort." $name $port) }}
{{- end }}
{{- else if and (not $.installed) (or (.status).desiredNumberScheduled (not (.status).observedGeneration)) }}
{{- range $pod.volumes }}
{{- if hasSuffix (print "/plugins/" $driver) ((.hostPath).path | default "" | trimSuffix "/") }}
{{- fail (printf "DaemonSet %s is another plugin for driver %s, so both drivers would attach to the same VMs. Stop that driver first, or set driverName and nodePool.name to run beside it. See docs/guides/swap.md and docs/guides/trial.md." $name $driver) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- /* The policies of node-pool.yaml judge only new attachments. This check judges those that exist. */}}
{{- define "diskmoor.checkPool" -}}
{{- $driver := include "diskmoor.driver" .root }}
{{- $upstream := include "diskmoor.upstreamDriver" .root }}
{{- $pool := (.root.Values.nodePool).name }}
{{- $label := include "diskmoor.poolLabel" .root }}
{{- $wasUpstream := eq ((.installed).driverName | default "") $upstream }}
{{- if eq $driver $upstream }}
{{- else if $pool }}
{{- $members := dict }}
{{- range (lookup "v1" "Node" "" "").items }}
{{- if eq (get (.metadata.labels | default dict) $label) $pool }}
{{- $_ := set $members .metadata.name true }}
{{- $isTainted := false }}
{{- range .spec.taints }}
{{- /* Kubernetes' own taints come and go. */}}
{{- $isTainted = or $isTainted (and (ne .effect "PreferNoSchedule") (not (hasPrefix "node.kubernetes.io/" .key))) }}
{{- end }}
{{- if not (or $isTainted $.installed) }}
{{- fail (printf "Node %s of pool %s has no NoSchedule taint, so pods with volumes of %s could be put there, and would not start. Taint the pool." .metadata.name $pool $upstream) }}
{{- end }}
{{- end }}
{{- end }}
{{- if not (or $members .installed) }}
{{- fail (printf "No node has the label %s=%s. Add the pool first, or correct nodePool.name and nodePool.label." $label $pool) }}
{{- end }}
{{- range (lookup "storage.k8s.io/v1" "VolumeAttachment" "" "").items }}
{{- if and (eq .spec.attacher $upstream) (hasKey $members .spec.nodeName) }}
{{- fail (printf "Node %s of pool %s has VolumeAttachment %s of %s, so both drivers would attach to its VM. Drain the node, or use a new pool." .spec.nodeName $pool .metadata.name $upstream) }}
{{- else if and (eq .spec.attacher $driver) (not (hasKey $members .spec.nodeName)) }}
{{- fail (printf "Node %s has VolumeAttachment %s of %s and is not in pool %s, so both drivers would attach to its VM. Stop the pod that uses it first." .spec.nodeName .metadata.name $driver $pool) }}
{{- end }}
{{- end }}
{{- /* Replicas, and disks that are attached directly, have no VolumeAttachment. */}}
{{- if lookup "apiextensions.k8s.io/v1" "CustomResourceDefinition" "" "azvolumeattachments.disk.csi.azure.com" }}
{{- range (lookup "disk.csi.azure.com/v1beta2" "AzVolumeAttachment" $.root.Values.recordsNamespace "").items }}
{{- if and (eq (dig "labels" "diskmoor.io/driver" "" .metadata) $driver) (not (hasKey $members .spec.nodeName)) }}
{{- fail (printf "Node %s has AzVolumeAttachment %s of %s and is not in pool %s, so both drivers would attach to its VM. Stop the pod that uses it first, and wait until the disk is detached." .spec.nodeName .metadata.name $driver $pool) }}
{{- end }}
{{- end }}
{{- end }}
{{- else if and (not $wasUpstream) (lookup "storage.k8s.io/v1" "CSIDriver" "" $upstream) }}
{{- fail (printf "The cluster also has driver %s, so both drivers would attach to the same VMs, and it can detach the disks of %s. Set nodePool.name to a pool that is diskmoor's alone. See docs/guides/trial.md." $upstream $driver) }}
{{- end }}
{{- end }}

{{- /* The API server would refuse these only after other objects had been applied. */}}
{{- define "diskmoor.checkClasses" -}}
{{- range $name, $class := include "diskmoor.storageClasses" .root | fromYaml }}
{{- with $stored := lookup "storage.k8s.io/v1" "StorageClass" "" $name }}
{{- $owner := get (.metadata.annotations | default dict) "meta.helm.sh/release-name" }}
{{- range $.others }}
{{- if eq .release $owner }}
{{- fail (printf "StorageClass %s belongs to release %s. Set storageClasses.%s=null, and give this release's classes other names." $name $owner $name) }}
{{- end }}
{{- end }}
{{- range $field := list "provisioner" "parameters" "reclaimPolicy" "volumeBindingMode" }}
{{- if not (deepEqual (get $stored $field) (get $class $field)) }}
{{- fail (printf "Kubernetes does not let the %s of StorageClass %s change. Run `kubectl delete storageclass %s` first; its volumes are not affected." $field $name $name) }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- range $name, $class := .root.Values.volumeSnapshotClasses }}
{{- if and (kindIs "map" $class) (not ($.root.Capabilities.APIVersions.Has "snapshot.storage.k8s.io/v1")) }}
{{- fail (printf "VolumeSnapshotClass %s needs the snapshot CRDs, which the cluster lacks. Install them and the snapshot-controller first." $name) }}
{{- end }}
{{- end }}
{{- end }}

{{- if lookup "v1" "Namespace" "" "kube-system" }}
{{- $facts := dict "root" . "others" list }}
{{- range (lookup "apps/v1" "Deployment" "" "").items }}
{{- $labels := .metadata.labels | default dict }}
{{- if and (eq (get $labels "app.kubernetes.io/name") "diskmoor") (eq (get $labels "app.kubernetes.io/component") "controller") }}
{{- $settings := include "diskmoor.settingsOf" . | fromYaml }}
{{- if and (eq $settings.release $.Release.Name) (eq $settings.namespace $.Release.Namespace) }}
{{- $_ := set $facts "installed" $settings }}
{{- else }}
{{- $_ := set $facts "others" (append $facts.others $settings) }}
{{- end }}
{{- end }}
{{- end }}
{{- range list "Driver" "Records" "OtherReleases" "Plugins" "Pool" "Classes" }}
{{- include (print "diskmoor.check" .) $facts }}
{{- end }}
{{- end }}
