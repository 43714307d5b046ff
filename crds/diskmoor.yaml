---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: azvolumeattachments.disk.csi.azure.com
spec:
  group: disk.csi.azure.com
  names:
    categories:
    - diskmoor
    kind: AzVolumeAttachment
    plural: azvolumeattachments
    shortNames:
    - azva
    singular: azvolumeattachment
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .spec.volumeName
      name: Volume
      type: string
    - jsonPath: .spec.nodeName
      name: Node
      type: string
    - jsonPath: .spec.role
      name: RequestedRole
      type: string
    - jsonPath: .status.detail.role
      name: Role
      type: string
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.detail.publish_context.LUN
      name: LUN
      type: string
    - jsonPath: .status.conditions[?(@.type=="Blocked")].reason
      name: Blocked
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .status.detail.previous_role
      name: PreviousRole
      priority: 1
      type: string
    - jsonPath: .status.conditions[?(@.type=="Blocked")].message
      name: Message
      priority: 1
      type: string
    name: v1beta2
    schema:
      openAPIV3Schema:
        description: One disk attached to one node.
        properties:
          spec:
            description: >-
              The disk, the node, and the role in which the node has the disk. Only the role
              can be edited.
            properties:
              nodeName:
                type: string
              role:
                description: The role asked for. The role granted is status.detail.role.
                enum:
                - Primary
                - Replica
                type: string
              volumeName:
                description: A name for the disk, for people. The handle is what identifies it.
                type: string
              volume_context:
                additionalProperties:
                  type: string
                description: The volume's attributes, such as cachingMode.
                nullable: true
                type: object
              volume_id:
                description: The disk's handle in the cloud.
                type: string
            required:
            - nodeName
            - role
            - volumeName
            - volume_id
            type: object
          status:
            nullable: true
            properties:
              annotation:
                additionalProperties:
                  type: string
                type: object
              conditions:
                description: Ready; Blocked while a request waits; IoFault while the node reports one.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              contendedBy:
                description: >-
                  Another node that has the disk attached and may have it mounted. While this is
                  set, the record is not usable.
                nullable: true
                type: string
              content:
                description: A copy of the AzVolume's, for the node.
                enum:
                - Blank
                - Used
                - null
                nullable: true
                type: string
              detach:
                description: "Set when a detach begins, and never removed: the record is not usable again."
                nullable: true
                properties:
                  from:
                    description: The state that the latest attempt started from.
                    enum:
                    - Pending
                    - Attaching
                    - Attached
                    - AttachmentFailed
                    - Detaching
                    - Detached
                    - DetachmentFailed
                    - ForceDetachPending
                    - null
                    nullable: true
                    type: string
                type: object
              detail:
                description: Written once the cloud has confirmed the attach.
                nullable: true
                properties:
                  previous_role:
                    description: A Primary may use the disk. A Replica only keeps it attached.
                    enum:
                    - Primary
                    - Replica
                    - null
                    nullable: true
                    type: string
                  publish_context:
                    additionalProperties:
                      type: string
                    description: "What the node needs to find the device: LUN."
                    type: object
                  role:
                    description: A Primary may use the disk. A Replica only keeps it attached.
                    enum:
                    - Primary
                    - Replica
                    type: string
                required:
                - role
                type: object
              epoch:
                description: |-
                  The epoch of the grant on which the record is, or last was, a Primary. No mount outlives its epoch. Absent
                  for a Primary that no grant of diskmoor's has made, which counts as epoch 0.
                format: int64
                nullable: true
                type: integer
              error:
                description: The last failure, until the operation succeeds.
                nullable: true
                properties:
                  code:
                    description: A gRPC status name, such as NOT_FOUND.
                    type: string
                  message:
                    type: string
                  parameters:
                    additionalProperties:
                      type: string
                    type: object
                required:
                - code
                - message
                type: object
              fence:
                description: "Set when a failover takes the disk from the node, and never removed: the record is not usable again."
                nullable: true
                properties:
                  pods:
                    description: The uids of the pods that are deleted once the fence is confirmed.
                    items:
                      type: string
                    type: array
                  preemption:
                    description: Set if the disk was armed.
                    nullable: true
                    properties:
                      epoch:
                        description: The epoch of the replica's key. Every later grant has a higher one.
                        format: int64
                        type: integer
                      nodeName:
                        type: string
                      since:
                        description: MicroTime is version of Time with microsecond level precision.
                        format: date-time
                        type: string
                    required:
                    - epoch
                    - nodeName
                    - since
                    type: object
                  since:
                    description: >-
                      Time is a wrapper around time.Time which supports correct marshaling to YAML
                      and JSON.  Wrappers are provided for many of the factory methods that the time
                      package offers.
                    format: date-time
                    type: string
                  start:
                    description: Why and when a failover began.
                    nullable: true
                    properties:
                      cause:
                        description: |-
                          Silent: the node's Lease was not renewed for the whole wait. Unreachable: it was silent, and answered no probe.
                          ProbesUnanswered: it answered neither the controller's probes nor a replica's. VmOff: it was silent, and its VM was off.
                          NodeDeleted: its Node was gone. Drill: an operator asked for the failover.
                        enum:
                        - Silent
                        - Unreachable
                        - ProbesUnanswered
                        - VmOff
                        - NodeDeleted
                        - Drill
                        type: string
                      lastSeenAt:
                        description: The node's last heartbeat, or its last answer to a probe. Absent for a drill.
                        format: date-time
                        nullable: true
                        type: string
                      revokedAt:
                        description: When the node lost the right to stage the disk.
                        format: date-time
                        type: string
                    required:
                    - cause
                    - revokedAt
                    type: object
                  step:
                    description: |-
                      Revoked: the node may no longer stage the disk. Preempt, Detach and PowerOff: that method is being applied. Preempted: a
                      replica holds the disk's reservation. VmOff: the cloud has since shown the VM stopped or gone. The fence is confirmed by
                      Preempted, by VmOff, or by the state Detached.
                    enum:
                    - Revoked
                    - Preempt
                    - Detach
                    - PowerOff
                    - Preempted
                    - VmOff
                    type: string
                required:
                - since
                - step
                type: object
              readOnly:
                description: The PersistentVolume is read-only, so the node writes nothing to the disk.
                type: boolean
              reservation:
                description: The plugin answers in its AzDriverNode's status.disks.
                nullable: true
                properties:
                  action:
                    description: |-
                      Hold: the Primary takes the reservation, once preempt-and-abort has worked on the disk. Require: the Primary mounts only
                      with the reservation, since a fenced VM is still attached. Observe: a Replica reads the Primary's key. Preempt: a Replica
                      takes the reservation from a fenced Primary. Release: the node clears a key of this epoch or an earlier one.
                    enum:
                    - Hold
                    - Require
                    - Observe
                    - Preempt
                    - Release
                    type: string
                  epoch:
                    description: The epoch whose key the action is about.
                    format: int64
                    type: integer
                  id:
                    description: "For Release: tells this request from an earlier one for the same epoch. The report repeats it."
                    nullable: true
                    type: string
                  probe:
                    description: "For Observe: the address and port of the Primary's node, if the plugin is to probe it."
                    nullable: true
                    type: string
                  victim:
                    description: "For Preempt: the epoch of the fenced Primary."
                    format: int64
                    nullable: true
                    type: integer
                required:
                - action
                - epoch
                type: object
              retry:
                nullable: true
                properties:
                  failures:
                    description: Failed attempts in a row.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  notBefore:
                    description: When the next attempt is due.
                    format: date-time
                    type: string
                  since:
                    description: When the first of them failed. Absent if an older release stored them.
                    format: date-time
                    nullable: true
                    type: string
                  strikes:
                    default: 0
                    description: The failures that count towards a forced detach, which follows the third.
                    format: uint32
                    minimum: 0.0
                    type: integer
                required:
                - failures
                - notBefore
                type: object
              state:
                description: Changes only along the state table.
                enum:
                - Pending
                - Attaching
                - Attached
                - AttachmentFailed
                - Detaching
                - Detached
                - DetachmentFailed
                - ForceDetachPending
                - null
                nullable: true
                type: string
              vm:
                description: >-
                  The VM, stored before the first cloud call so that a detach does not need the
                  Node.
                nullable: true
                properties:
                  id:
                    description: The VM's address in the cloud.
                    type: string
                  uniqueId:
                    description: >-
                      Tells this VM from a later one at the same address. Absent if the VM was
                      already gone.
                    nullable: true
                    type: string
                required:
                - id
                type: object
            type: object
        required:
        - spec
        title: AzVolumeAttachment
        type: object
        x-kubernetes-validations:
        - message: "status.state: the first state must be one of Pending, Attaching, Detaching"
          rule: >-
            (has(oldSelf.status) && has(oldSelf.status.state)) || !(has(self.status) &&
            has(self.status.state)) || self.status.state in ['Pending', 'Attaching', 'Detaching']
        - message: "status.state: Pending can only be followed by Attaching, Detaching"
          rule: "!(has(oldSelf.status) && has(oldSelf.status.state) && oldSelf.status.state == 'Pending') || (has(self.status) && has(self.status.state) && self.status.state in ['Pending', 'Attaching', 'Detaching'])"
        - message: "status.state: Attaching can only be followed by Attached, AttachmentFailed, Pending"
          rule: "!(has(oldSelf.status) && has(oldSelf.status.state) && oldSelf.status.state == 'Attaching') || (has(self.status) && has(self.status.state) && self.status.state in ['Attaching', 'Attached', 'AttachmentFailed', 'Pending'])"
        - message: "status.state: Attached can only be followed by Detaching, ForceDetachPending, Pending"
          rule: "!(has(oldSelf.status) && has(oldSelf.status.state) && oldSelf.status.state == 'Attached') || (has(self.status) && has(self.status.state) && self.status.state in ['Attached', 'Detaching', 'ForceDetachPending', 'Pending'])"
        - message: "status.state: AttachmentFailed can only be followed by Detaching, Pending"
          rule: "!(has(oldSelf.status) && has(oldSelf.status.state) && oldSelf.status.state == 'AttachmentFailed') || (has(self.status) && has(self.status.state) && self.status.state in ['AttachmentFailed', 'Detaching', 'Pending'])"
        - message: "status.state: Detaching can only be followed by Detached, DetachmentFailed, Attached"
          rule: "!(has(oldSelf.status) && has(oldSelf.status.state) && oldSelf.status.state == 'Detaching') || (has(self.status) && has(self.status.state) && self.status.state in ['Detaching', 'Detached', 'DetachmentFailed', 'Attached'])"
        - message: "status.state: Detached is final, so delete the record"
          rule: "!(has(oldSelf.status) && has(oldSelf.status.state) && oldSelf.status.state == 'Detached') || (has(self.status) && has(self.status.state) && self.status.state in ['Detached'])"
        - message: "status.state: DetachmentFailed can only be followed by ForceDetachPending, Detaching"
          rule: "!(has(oldSelf.status) && has(oldSelf.status.state) && oldSelf.status.state == 'DetachmentFailed') || (has(self.status) && has(self.status.state) && self.status.state in ['DetachmentFailed', 'ForceDetachPending', 'Detaching'])"
        - message: "status.state: ForceDetachPending can only be followed by Detaching"
          rule: "!(has(oldSelf.status) && has(oldSelf.status.state) && oldSelf.status.state == 'ForceDetachPending') || (has(self.status) && has(self.status.state) && self.status.state in ['ForceDetachPending', 'Detaching'])"
        - message: "spec.volumeName is immutable: delete the record and create another"
          rule: self.spec.volumeName == oldSelf.spec.volumeName
        - message: "spec.volume_id is immutable: delete the record and create another"
          rule: self.spec.volume_id == oldSelf.spec.volume_id
        - message: "spec.nodeName is immutable: delete the record and create another"
          rule: self.spec.nodeName == oldSelf.spec.nodeName
        - message: "spec.volume_context is immutable: delete the record and create another"
          rule: "(has(self.spec.volume_context) ? self.spec.volume_context : {}) == (has(oldSelf.spec.volume_context) ? oldSelf.spec.volume_context : {})"
        - message: "status.detach cannot be removed: let the detach finish, then create another record"
          rule: "!(has(oldSelf.status) && has(oldSelf.status.detach)) || (has(self.status) && has(self.status.detach))"
        - message: "status.fence cannot be removed: let the detach finish, then create another record"
          rule: "!(has(oldSelf.status) && has(oldSelf.status.fence)) || (has(self.status) && has(self.status.fence))"
    served: true
    storage: true
    subresources:
      status: {}
  - name: v1beta1
    schema:
      openAPIV3Schema:
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: false
    storage: false
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: azvolumes.disk.csi.azure.com
spec:
  group: disk.csi.azure.com
  names:
    categories:
    - diskmoor
    kind: AzVolume
    plural: azvolumes
    shortNames:
    - azv
    singular: azvolume
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.claim
      name: Claim
      type: string
    - jsonPath: .status.state
      name: State
      type: string
    - jsonPath: .status.writers[*].nodeName
      name: Writer
      type: string
    - jsonPath: .status.protection.failover
      name: Failover
      type: string
    - jsonPath: .status.replicas.wanted
      name: Wanted
      type: integer
    - jsonPath: .status.replicas.ready
      name: Replicas
      type: integer
    - jsonPath: .status.conditions[?(@.type=="Blocked")].reason
      name: Blocked
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    - jsonPath: .spec.persistentVolume
      name: PV
      priority: 1
      type: string
    - jsonPath: .status.detail.volume_id
      name: Handle
      priority: 1
      type: string
    name: v1beta2
    schema:
      openAPIV3Schema:
        description: One disk, and the nodes that may write to it.
        properties:
          spec:
            description: |-
              A description of the disk. Creating or deleting an AzVolume never creates or deletes the disk: only a claim and
              its PersistentVolume do.
            properties:
              accessibilityRequirements:
                nullable: true
                properties:
                  preferred:
                    items:
                      properties:
                        segments:
                          additionalProperties:
                            type: string
                          nullable: true
                          type: object
                      type: object
                    nullable: true
                    type: array
                  requisite:
                    items:
                      properties:
                        segments:
                          additionalProperties:
                            type: string
                          nullable: true
                          type: object
                      type: object
                    nullable: true
                    type: array
                type: object
              capacityRange:
                nullable: true
                properties:
                  limit_bytes:
                    format: int64
                    nullable: true
                    type: integer
                  required_bytes:
                    format: int64
                    nullable: true
                    type: integer
                type: object
              contentVolumeSource:
                nullable: true
                properties:
                  content_source:
                    description: 0 volume, 1 snapshot.
                    format: int32
                    type: integer
                  content_source_id:
                    type: string
                required:
                - content_source
                - content_source_id
                type: object
              maxMountReplicaCount:
                description: >-
                  How many replicas to keep, unless an annotation or the PersistentVolume says
                  otherwise.
                format: int32
                type: integer
              mutableParameters:
                additionalProperties:
                  type: string
                description: Those of the VolumeAttributesClass with which the disk was ordered.
                nullable: true
                type: object
              parameters:
                additionalProperties:
                  type: string
                nullable: true
                type: object
              persistentVolume:
                nullable: true
                type: string
              secrets:
                additionalProperties:
                  type: string
                description: >-
                  Kept where the upstream driver stored them. diskmoor neither reads nor writes
                  these.
                nullable: true
                type: object
              volumeCapability:
                description: >-
                  Where no PersistentVolume names the disk, these decide whether it may have
                  several Primaries.
                items:
                  properties:
                    access_mode:
                      description: |-
                        The CSI access mode. Single-node: 1 writer, 2 reader, 6 single writer, 7 multiple writers.
                        Multi-node: 3 reader, 4 single writer, 5 multiple writers.
                      format: int32
                      type: integer
                    access_type:
                      description: 0 block, 1 mount.
                      format: int32
                      type: integer
                    fs_type:
                      nullable: true
                      type: string
                    mount_flags:
                      items:
                        type: string
                      nullable: true
                      type: array
                  required:
                  - access_mode
                  - access_type
                  type: object
                type: array
              volumeName:
                type: string
            required:
            - maxMountReplicaCount
            - volumeCapability
            - volumeName
            type: object
          status:
            nullable: true
            properties:
              annotation:
                additionalProperties:
                  type: string
                type: object
              claim:
                description: The claim that the disk is bound to, as `namespace/name`.
                nullable: true
                type: string
              cleanups:
                description: Recent detaches of dangling attachments, kept to bound how often they are tried.
                items:
                  properties:
                    nodeName:
                      type: string
                    time:
                      description: >-
                        Time is a wrapper around time.Time which supports correct marshaling to YAML
                        and JSON.  Wrappers are provided for many of the factory methods that the time
                        package offers.
                      format: date-time
                      type: string
                    uid:
                      description: The AzVolumeAttachment through which the disk was detached.
                      type: string
                  required:
                  - nodeName
                  - time
                  - uid
                  type: object
                type: array
              conditions:
                description: Blocked, while a creation, change or deletion waits.
                items:
                  description: >-
                    Condition contains details for one aspect of the current state of this API
                    Resource.
                  properties:
                    lastTransitionTime:
                      description: >-
                        lastTransitionTime is the last time the condition transitioned from one status
                        to another. This should be when the underlying condition changed.  If that is not
                        known, then using the time when the API field changed is acceptable.
                      format: date-time
                      type: string
                    message:
                      description: >-
                        message is a human readable message indicating details about the transition.
                        This may be an empty string.
                      type: string
                    observedGeneration:
                      description: >-
                        observedGeneration represents the .metadata.generation that the condition was
                        set based upon. For instance, if .metadata.generation is currently 12, but the
                        .status.conditions[x].observedGeneration is 9, the condition is out of date with
                        respect to the current state of the instance.
                      format: int64
                      type: integer
                    reason:
                      description: >-
                        reason contains a programmatic identifier indicating the reason for the
                        condition's last transition. Producers of specific condition types may define expected
                        values and meanings for this field, and whether the values are considered a
                        guaranteed API. The value should be a CamelCase string. This field may not be empty.
                      type: string
                    status:
                      description: status of the condition, one of True, False, Unknown.
                      type: string
                    type:
                      description: type of condition in CamelCase or in foo.example.com/CamelCase.
                      type: string
                  required:
                  - lastTransitionTime
                  - message
                  - reason
                  - status
                  - type
                  type: object
                type: array
              content:
                description: >-
                  Absent if nothing is known, as for a disk that diskmoor did not create and no
                  node of its has used.
                enum:
                - Blank
                - Used
                - null
                nullable: true
                type: string
              copying:
                description: >-
                  The cloud is still copying the data source to the disk, so the data source is
                  not deleted yet.
                type: boolean
              detail:
                nullable: true
                properties:
                  accessible_topology:
                    items:
                      properties:
                        segments:
                          additionalProperties:
                            type: string
                          nullable: true
                          type: object
                      type: object
                    nullable: true
                    type: array
                  capacity_bytes:
                    description: 0 if unknown.
                    format: int64
                    type: integer
                  content_source:
                    nullable: true
                    properties:
                      content_source:
                        description: 0 volume, 1 snapshot.
                        format: int32
                        type: integer
                      content_source_id:
                        type: string
                    required:
                    - content_source
                    - content_source_id
                    type: object
                  node_expansion_required:
                    type: boolean
                  parameters:
                    additionalProperties:
                      type: string
                    nullable: true
                    type: object
                  volume_id:
                    description: The disk's handle in the cloud.
                    type: string
                required:
                - capacity_bytes
                - node_expansion_required
                - volume_id
                type: object
              epoch:
                description: The epoch of the latest grant or preemption. It only rises.
                format: int64
                nullable: true
                type: integer
              error:
                nullable: true
                properties:
                  code:
                    description: A gRPC status name, such as NOT_FOUND.
                    type: string
                  message:
                    type: string
                  parameters:
                    additionalProperties:
                      type: string
                    type: object
                required:
                - code
                - message
                type: object
              failovers:
                description: The last few failovers, oldest first.
                items:
                  description: >-
                    One failover of one disk. The times are by the controller's clock, and each is
                    absent until its stage is reached.
                  properties:
                    evidence:
                      description: |-
                        What showed that the old node could no longer write. Reservation: a replica took the disk's persistent reservation.
                        Detach: the cloud detached the disk. VmOff: the cloud showed the VM stopped or gone.
                      enum:
                      - Reservation
                      - Detach
                      - VmOff
                      - null
                      nullable: true
                      type: string
                    fencedAt:
                      description: MicroTime is version of Time with microsecond level precision.
                      format: date-time
                      nullable: true
                      type: string
                    fromNode:
                      type: string
                    pod:
                      description: The pod that was failed over, as `namespace/name`.
                      type: string
                    podDeletedAt:
                      description: MicroTime is version of Time with microsecond level precision.
                      format: date-time
                      nullable: true
                      type: string
                    start:
                      description: Why and when a failover began.
                      properties:
                        cause:
                          description: |-
                            Silent: the node's Lease was not renewed for the whole wait. Unreachable: it was silent, and answered no probe.
                            ProbesUnanswered: it answered neither the controller's probes nor a replica's. VmOff: it was silent, and its VM was off.
                            NodeDeleted: its Node was gone. Drill: an operator asked for the failover.
                          enum:
                          - Silent
                          - Unreachable
                          - ProbesUnanswered
                          - VmOff
                          - NodeDeleted
                          - Drill
                          type: string
                        lastSeenAt:
                          description: The node's last heartbeat, or its last answer to a probe. Absent for a drill.
                          format: date-time
                          nullable: true
                          type: string
                        revokedAt:
                          description: When the node lost the right to stage the disk.
                          format: date-time
                          type: string
                      required:
                      - cause
                      - revokedAt
                      type: object
                    toNode:
                      nullable: true
                      type: string
                    uid:
                      description: The uid of the AzVolumeAttachment that was fenced.
                      type: string
                    usableAt:
                      description: When the disk became usable on the new node.
                      format: date-time
                      nullable: true
                      type: string
                  required:
                  - fromNode
                  - start
                  - uid
                  type: object
                type: array
              hold:
                description: >-
                  From when a pod stops while a change needs the disk detached, until the next
                  pod has the disk.
                nullable: true
                properties:
                  podIsStopping:
                    description: The last pod is still stopping. The time starts afresh once it has gone.
                    type: boolean
                  until:
                    description: After this time the next pod goes on, whether or not the disk has been changed.
                    format: date-time
                    type: string
                required:
                - until
                type: object
              lateDetaches:
                additionalProperties:
                  description: >-
                    Time is a wrapper around time.Time which supports correct marshaling to YAML
                    and JSON.  Wrappers are provided for many of the factory methods that the time
                    package offers.
                  format: date-time
                  type: string
                description: |-
                  By VM: until when a request to detach the disk that got no answer may still land. The disk is not attached to that
                  VM again before.
                type: object
              maxShares:
                description: >-
                  The disk's maxShares, once diskmoor has changed that or has found it high
                  enough.
                format: uint32
                minimum: 0.0
                nullable: true
                type: integer
              migration:
                description: While the cloud converts the disk's data to another type of disk.
                nullable: true
                properties:
                  percent:
                    description: The progress that the last event has reported. Absent before the first event.
                    format: uint8
                    maximum: 255.0
                    minimum: 0.0
                    nullable: true
                    type: integer
                type: object
              modify:
                description: While it is asked to take on a VolumeAttributesClass.
                nullable: true
                properties:
                  error:
                    description: The last failure, until it succeeds.
                    nullable: true
                    properties:
                      code:
                        description: A gRPC status name, such as NOT_FOUND.
                        type: string
                      message:
                        type: string
                      parameters:
                        additionalProperties:
                          type: string
                        type: object
                    required:
                    - code
                    - message
                    type: object
                  needsDetach:
                    default: false
                    description: The cloud makes this change only while the disk is detached everywhere.
                    type: boolean
                  phase:
                    description: |-
                      No attach or detach starts while it is Running. Uncertain: it failed, and may have had an effect. Refused: it had
                      none.
                    enum:
                    - Running
                    - Uncertain
                    - Refused
                    - Done
                    type: string
                  retry:
                    nullable: true
                    properties:
                      failures:
                        description: Failed attempts in a row.
                        format: uint32
                        minimum: 0.0
                        type: integer
                      notBefore:
                        description: When the next attempt is due.
                        format: date-time
                        type: string
                      since:
                        description: When the first of them failed. Absent if an older release stored them.
                        format: date-time
                        nullable: true
                        type: string
                      strikes:
                        default: 0
                        description: The failures that count towards a forced detach, which follows the third.
                        format: uint32
                        minimum: 0.0
                        type: integer
                    required:
                    - failures
                    - notBefore
                    type: object
                  target:
                    description: The size in bytes, or the parameters.
                    type: string
                required:
                - phase
                - target
                type: object
              protection:
                description: Present while the volume asks for failover or for replicas.
                nullable: true
                properties:
                  failover:
                    description: The value of diskmoor.io/failover that applies to the volume, or `invalid`.
                    type: string
                  message:
                    description: The cause, and the step that would change it.
                    type: string
                  protected:
                    default: false
                    description: >-
                      The pod would be failed over, and to a node that has the replicas which it asks
                      for.
                    type: boolean
                  reason:
                    description: Set if the pod does not get what its volumes ask for.
                    type: string
                required:
                - failover
                type: object
              replicas:
                description: >-
                  Present while replicas are asked for, or while some that the controller placed
                  remain.
                nullable: true
                properties:
                  avoided:
                    additionalProperties:
                      description: >-
                        Time is a wrapper around time.Time which supports correct marshaling to YAML
                        and JSON.  Wrappers are provided for many of the factory methods that the time
                        package offers.
                      format: date-time
                      type: string
                    description: Nodes where a replica failed or was evicted, and until when each is passed over.
                    type: object
                  idleDeadline:
                    description: "While the disk has no Primary: when the replicas that the controller placed are released."
                    format: date-time
                    nullable: true
                    type: string
                  maxShares:
                    description: As the cloud last showed it.
                    format: uint32
                    minimum: 0.0
                    nullable: true
                    type: integer
                  pluginDeadline:
                    description: "While the plugin on a replica's node is not registered: when that replica may move to another node."
                    format: date-time
                    nullable: true
                    type: string
                  pod:
                    description: The pod, as `namespace/name`, whose constraints they were placed by.
                    nullable: true
                    type: string
                  ready:
                    format: uint32
                    minimum: 0.0
                    type: integer
                  wanted:
                    format: uint32
                    minimum: 0.0
                    type: integer
                required:
                - ready
                - wanted
                type: object
              reservation:
                description: >-
                  Present while the volume asks for failover, or its disk may have a persistent
                  reservation of diskmoor's.
                nullable: true
                properties:
                  armed:
                    description: >-
                      The Primary holds the reservation, a replica has read its key, and
                      preempt-and-abort has worked on the disk.
                    type: boolean
                  mayBeHeld:
                    description: >-
                      A node has been asked to reserve the disk, and none has since found it free of
                      diskmoor's keys.
                    type: boolean
                  message:
                    type: string
                  reason:
                    description: Why the disk is not armed, in one word. A failover then uses the cloud's fence.
                    type: string
                required:
                - armed
                type: object
              resize:
                description: While the disk is asked to grow.
                nullable: true
                properties:
                  error:
                    description: The last failure, until it succeeds.
                    nullable: true
                    properties:
                      code:
                        description: A gRPC status name, such as NOT_FOUND.
                        type: string
                      message:
                        type: string
                      parameters:
                        additionalProperties:
                          type: string
                        type: object
                    required:
                    - code
                    - message
                    type: object
                  needsDetach:
                    default: false
                    description: The cloud makes this change only while the disk is detached everywhere.
                    type: boolean
                  phase:
                    description: |-
                      No attach or detach starts while it is Running. Uncertain: it failed, and may have had an effect. Refused: it had
                      none.
                    enum:
                    - Running
                    - Uncertain
                    - Refused
                    - Done
                    type: string
                  retry:
                    nullable: true
                    properties:
                      failures:
                        description: Failed attempts in a row.
                        format: uint32
                        minimum: 0.0
                        type: integer
                      notBefore:
                        description: When the next attempt is due.
                        format: date-time
                        type: string
                      since:
                        description: When the first of them failed. Absent if an older release stored them.
                        format: date-time
                        nullable: true
                        type: string
                      strikes:
                        default: 0
                        description: The failures that count towards a forced detach, which follows the third.
                        format: uint32
                        minimum: 0.0
                        type: integer
                    required:
                    - failures
                    - notBefore
                    type: object
                  target:
                    description: The size in bytes, or the parameters.
                    type: string
                required:
                - phase
                - target
                type: object
              retry:
                description: After a failure to create or delete the disk.
                nullable: true
                properties:
                  failures:
                    description: Failed attempts in a row.
                    format: uint32
                    minimum: 0.0
                    type: integer
                  notBefore:
                    description: When the next attempt is due.
                    format: date-time
                    type: string
                  since:
                    description: When the first of them failed. Absent if an older release stored them.
                    format: date-time
                    nullable: true
                    type: string
                  strikes:
                    default: 0
                    description: The failures that count towards a forced detach, which follows the third.
                    format: uint32
                    minimum: 0.0
                    type: integer
                required:
                - failures
                - notBefore
                type: object
              share:
                description: While it is asked to have another maxShares.
                nullable: true
                properties:
                  error:
                    description: The last failure, until it succeeds.
                    nullable: true
                    properties:
                      code:
                        description: A gRPC status name, such as NOT_FOUND.
                        type: string
                      message:
                        type: string
                      parameters:
                        additionalProperties:
                          type: string
                        type: object
                    required:
                    - code
                    - message
                    type: object
                  needsDetach:
                    default: false
                    description: The cloud makes this change only while the disk is detached everywhere.
                    type: boolean
                  phase:
                    description: |-
                      No attach or detach starts while it is Running. Uncertain: it failed, and may have had an effect. Refused: it had
                      none.
                    enum:
                    - Running
                    - Uncertain
                    - Refused
                    - Done
                    type: string
                  retry:
                    nullable: true
                    properties:
                      failures:
                        description: Failed attempts in a row.
                        format: uint32
                        minimum: 0.0
                        type: integer
                      notBefore:
                        description: When the next attempt is due.
                        format: date-time
                        type: string
                      since:
                        description: When the first of them failed. Absent if an older release stored them.
                        format: date-time
                        nullable: true
                        type: string
                      strikes:
                        default: 0
                        description: The failures that count towards a forced detach, which follows the third.
                        format: uint32
                        minimum: 0.0
                        type: integer
                    required:
                    - failures
                    - notBefore
                    type: object
                  target:
                    description: The size in bytes, or the parameters.
                    type: string
                required:
                - phase
                - target
                type: object
              state:
                description: >-
                  Created, unless the disk is being created or deleted, or the upstream driver
                  left another state.
                type: string
              unansweredAt:
                description: >-
                  When a request to create the disk last got no answer. For a day after that, a
                  disk that it makes late is deleted.
                format: date-time
                nullable: true
                type: string
              unsettledUntil:
                description: >-
                  Until when an unanswered request to create the disk may still land. A deletion
                  is repeated after that.
                format: date-time
                nullable: true
                type: string
              unusedSince:
                description: >-
                  Since when nothing refers to the disk. An AzVolume that the controller made is
                  deleted a while later.
                format: date-time
                nullable: true
                type: string
              writers:
                description: "Who has the right to write: one node, or several for a multi-node volume. Taken by compare-and-swap."
                items:
                  description: The right to write, granted to one generation of one AzVolumeAttachment.
                  properties:
                    attachment:
                      description: The AzVolumeAttachment's name.
                      type: string
                    epoch:
                      description: >-
                        Tells this grant from every other of the disk. Absent for a Primary that has no
                        epoch.
                      format: int64
                      nullable: true
                      type: integer
                    generation:
                      description: Only this generation of the record can become Primary on this grant.
                      format: int64
                      type: integer
                    nodeName:
                      type: string
                    uid:
                      type: string
                  required:
                  - attachment
                  - generation
                  - nodeName
                  - uid
                  type: object
                type: array
            required:
            - state
            type: object
        required:
        - spec
        title: AzVolume
        type: object
    served: true
    storage: true
    subresources:
      status: {}
  - name: v1beta1
    schema:
      openAPIV3Schema:
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: false
    storage: false
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: azdrivernodes.disk.csi.azure.com
spec:
  group: disk.csi.azure.com
  names:
    categories:
    - diskmoor
    kind: AzDriverNode
    plural: azdrivernodes
    shortNames:
    - azdn
    singular: azdrivernode
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - jsonPath: .status.readyForVolumeAllocation
      name: Ready
      type: boolean
    - jsonPath: .status.statusMessage
      name: Message
      type: string
    - jsonPath: .metadata.creationTimestamp
      name: Age
      type: date
    name: v1beta2
    schema:
      openAPIV3Schema:
        description: What the plugin on one node reports.
        properties:
          spec:
            description: The node that the report is from. The object has the same name.
            properties:
              fenced:
                description: "Written by the controller: disks that were taken while the node may have had them mounted."
                items:
                  properties:
                    bootId:
                      description: The node's at the time. A new one ends the entry, as does status.cleaned.
                      type: string
                    lun:
                      description: No other disk gets this slot while the entry stands.
                      format: uint8
                      maximum: 255.0
                      minimum: 0.0
                      nullable: true
                      type: integer
                    uid:
                      description: The AzVolumeAttachment's.
                      type: string
                    vm:
                      description: |-
                        The VM that had the disk. Once the Node or this object has been deleted, the entry also ends when the cloud
                        shows that VM stopped or gone.
                      nullable: true
                      properties:
                        id:
                          description: The VM's address in the cloud.
                          type: string
                        uniqueId:
                          description: >-
                            Tells this VM from a later one at the same address. Absent if the VM was
                            already gone.
                          nullable: true
                          type: string
                      required:
                      - id
                      type: object
                    volumeId:
                      type: string
                  required:
                  - bootId
                  - uid
                  - volumeId
                  type: object
                type: array
              nodeName:
                type: string
              protected:
                description: |-
                  Written by the controller: the node writes to a disk that asks for failover, or lately did. The controller then
                  probes the node, and the plugin reports status.scheduledEvents.
                type: boolean
              releaseRequests:
                description: "Written by the controller: disks that the plugin is asked to release. At most one request for each disk."
                items:
                  description: >-
                    Asks the plugin to stop using a disk, and to say in status.disks whether
                    anything on the node still has it open.
                  properties:
                    epoch:
                      description: |-
                        The plugin removes a staging mount of this epoch or an earlier one, if no pod has the volume. It leaves a
                        mount of a later epoch alone.
                      format: int64
                      type: integer
                    publishContext:
                      additionalProperties:
                        type: string
                      description: "What the node needs to find the device: LUN."
                      type: object
                    time:
                      description: |-
                        When the controller asked, by its own clock. The reply repeats it, and the plugin never compares it with the
                        node's clock.
                      format: date-time
                      type: string
                    volumeId:
                      type: string
                  required:
                  - epoch
                  - time
                  - volumeId
                  type: object
                type: array
              vmSizeLimits:
                description: "Written by the controller: what the cloud says of the size in status.vmSize."
                nullable: true
                properties:
                  iops:
                    description: The IOPS of all uncached disks together.
                    format: uint32
                    minimum: 0.0
                    nullable: true
                    type: integer
                  maxDataDiskCount:
                    format: uint32
                    minimum: 0.0
                    type: integer
                  mibPerSecond:
                    description: The throughput of all uncached disks together.
                    format: uint32
                    minimum: 0.0
                    nullable: true
                    type: integer
                  vmSize:
                    type: string
                required:
                - maxDataDiskCount
                - vmSize
                type: object
            required:
            - nodeName
            type: object
          status:
            nullable: true
            properties:
              cleaned:
                description: The uids in spec.fenced of which the node has no mount and no device left.
                items:
                  type: string
                type: array
              conditions:
                items:
                  properties:
                    lastHeartbeatTime:
                      description: >-
                        Time is a wrapper around time.Time which supports correct marshaling to YAML
                        and JSON.  Wrappers are provided for many of the factory methods that the time
                        package offers.
                      format: date-time
                      nullable: true
                      type: string
                    lastTransitionTime:
                      description: >-
                        Time is a wrapper around time.Time which supports correct marshaling to YAML
                        and JSON.  Wrappers are provided for many of the factory methods that the time
                        package offers.
                      format: date-time
                      nullable: true
                      type: string
                    message:
                      nullable: true
                      type: string
                    reason:
                      nullable: true
                      type: string
                    status:
                      type: string
                    type:
                      type: string
                  required:
                  - status
                  - type
                  type: object
                type: array
              disks:
                description: >-
                  The disks that are staged, that were released lately, or that the controller
                  has asked about.
                items:
                  description: The plugin's first-hand report on one disk.
                  properties:
                    needsEpoch:
                      description: |-
                        The kubelet asks to stage the disk, and the record's epoch has been released. The controller answers by
                        granting a later epoch.
                      type: boolean
                    releasedEpoch:
                      description: >-
                        The node has no mount of this epoch or an earlier one, and will never make one.
                        This never becomes untrue.
                      format: int64
                      nullable: true
                      type: integer
                    reply:
                      description: The answer to the disk's entry in spec.releaseRequests.
                      nullable: true
                      properties:
                        message:
                          description: "Unless the disk is Released: what has it open."
                          type: string
                        outcome:
                          description: |-
                            Released: nothing on the node has the disk mounted or open. Published: a pod has the volume, or it is staged in a
                            later epoch than the request names. Held: something else has it mounted or open for writing. Unconfirmed: a process
                            only reads the device, or the plugin met an error.
                          enum:
                          - Released
                          - Published
                          - Held
                          - Unconfirmed
                          type: string
                        requestTime:
                          description: The time of the request that this answers.
                          format: date-time
                          type: string
                      required:
                      - outcome
                      - requestTime
                      type: object
                    reservation:
                      description: The answer to status.reservation of the disk's AzVolumeAttachment.
                      nullable: true
                      properties:
                        action:
                          description: The request that this answers.
                          enum:
                          - Hold
                          - Require
                          - Observe
                          - Preempt
                          - Release
                          type: string
                        epoch:
                          format: int64
                          type: integer
                        id:
                          nullable: true
                          type: string
                        key:
                          description: The key that holds the reservation, in hexadecimal.
                          nullable: true
                          type: string
                        message:
                          description: The cause, for Unsupported and Failed.
                          type: string
                        probesUnanswered:
                          description: >-
                            The address that the request names has answered probes, and has now answered
                            none for 3 s.
                          type: boolean
                        state:
                          description: |-
                            Free: the disk has no reservation. Held: this node holds it. Preempted: this node has taken it from the victim, whose
                            queued writes were aborted. Found: the key was read, and this node has left it alone. Unsupported: the disk or its bus
                            refuses a command that is needed. Failed: a command has failed or hangs.
                          enum:
                          - Free
                          - Held
                          - Preempted
                          - Found
                          - Unsupported
                          - Failed
                          type: string
                      required:
                      - action
                      - epoch
                      - state
                      type: object
                    stagedEpoch:
                      description: "Present while the node has the disk staged: the epoch of that mount. 0 for a mount made without an epoch."
                      format: int64
                      nullable: true
                      type: integer
                    volumeId:
                      type: string
                  required:
                  - volumeId
                  type: object
                type: array
              faults:
                description: Staged disks that the node cannot read.
                items:
                  properties:
                    message:
                      type: string
                    uid:
                      description: The AzVolumeAttachment's.
                      type: string
                  required:
                  - message
                  - uid
                  type: object
                type: array
              knowsScheduledEvents:
                description: >-
                  The plugin can read the cloud's notices, or the cloud gives none. Otherwise the
                  VM may be frozen at any time.
                nullable: true
                type: boolean
              lastHeartbeatTime:
                description: When the plugin last started. It writes on change only, so this is no heartbeat.
                format: date-time
                nullable: true
                type: string
              opened:
                description: |-
                  The uids of the AzVolumeAttachments whose disks the node is about to put to use, or has. The controller
                  answers by setting their status.content to Used.
                items:
                  type: string
                type: array
              readyForVolumeAllocation:
                nullable: true
                type: boolean
              reportsDisksSince:
                description: |-
                  The same as lastHeartbeatTime if the plugin keeps status.disks and answers spec.releaseRequests. An older plugin
                  rewrites only that one, which voids what its predecessor left here.
                format: date-time
                nullable: true
                type: string
              reservesDisksSince:
                description: The same as lastHeartbeatTime if the plugin knows persistent reservations.
                format: date-time
                nullable: true
                type: string
              scheduledEvents:
                description: What the cloud has announced for the node's VM, while spec.protected is set.
                items:
                  properties:
                    eventType:
                      description: >-
                        Azure's types of Scheduled Events. A Freeze pauses the VM, and every other type
                        ends its processes.
                      enum:
                      - Freeze
                      - Reboot
                      - Redeploy
                      - Preempt
                      - Terminate
                      type: string
                    notBefore:
                      description: By the cloud's clock. Absent once the event has started.
                      format: date-time
                      nullable: true
                      type: string
                  required:
                  - eventType
                  type: object
                type: array
              statusMessage:
                nullable: true
                type: string
              vmSize:
                description: The size of the node's VM, where its number of slots depends on that.
                nullable: true
                type: string
            type: object
        required:
        - spec
        title: AzDriverNode
        type: object
    served: true
    storage: true
    subresources:
      status: {}
  - name: v1beta1
    schema:
      openAPIV3Schema:
        type: object
        x-kubernetes-preserve-unknown-fields: true
    served: false
    storage: false
