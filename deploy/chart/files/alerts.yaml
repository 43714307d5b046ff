# Prometheus rules for diskmoor. Every replica of the controller counts the same objects, hence max and not sum.
# Each runbook_url is a path in the release's docs. Put the address at which you serve those in front of it.
groups:
  - name: diskmoor
    rules:
      - alert: DiskmoorAbsent
        expr: absent(diskmoor_leader)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No diskmoor controller is being scraped.
          description: If none is running, no disk is attached or detached. Run `diskmoor doctor`.
          runbook_url: docs/guides/alerts.md#diskmoorabsent

      - alert: DiskmoorNoLeader
        expr: max by (driver) (diskmoor_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No controller for {{ $labels.driver }} leads.
          description: >-
            No disk is attached or detached. Another driver may hold the Leases, or the volumes have been handed back.
            Run `diskmoor doctor`.
          runbook_url: docs/guides/alerts.md#diskmoornoleader

      - alert: DiskmoorCloudAccessFailing
        expr: max by (driver) (diskmoor_cloud_access_failing) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The cloud of {{ $labels.driver }} is out of reach, or denies the controller.
          description: Run `diskmoor doctor` for the cloud's answer.
          runbook_url: docs/guides/alerts.md#diskmoorcloudaccessfailing

      # The controller repeats these events every 20 minutes for as long as they hold.
      - alert: DiskmoorFailoverHeldUp
        expr: sum by (driver, reason) (increase(diskmoor_events_total{reason=~"FailoverBlocked|FailoverSuspended"}[25m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A node is silent, and its pods are not being failed over.
          description: Run `diskmoor status` for the pods and the cause ({{ $labels.reason }}).
          runbook_url: docs/guides/alerts.md#diskmoorfailoverheldup

      - alert: DiskmoorFenceUnconfirmed
        expr: max by (driver) (diskmoor_unconfirmed_fences) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The cloud has not confirmed a fence.
          description: The pod stays down until it does. Run `diskmoor status`. Stopping the VM confirms the fence.
          runbook_url: docs/guides/alerts.md#diskmoorfenceunconfirmed

      - alert: DiskmoorIoFault
        expr: max by (driver) (diskmoor_io_faults) > 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A node cannot read a disk of {{ $labels.driver }}.
          description: Run `diskmoor status` for the disk and its node.
          runbook_url: docs/guides/alerts.md#diskmooriofault

      - alert: DiskmoorAttachStuck
        expr: max by (driver) (diskmoor_attach_wait_seconds) > 300
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A pod has waited {{ $value | humanizeDuration }} for a disk of {{ $labels.driver }}.
          description: Run `diskmoor status` to find it, and `diskmoor explain pod/NAME` for the cause.
          runbook_url: docs/guides/alerts.md#diskmoorattachstuck

      # NeedsDetach waits for the pod's next restart, and CreateMayLand for a time that diskmoor sets.
      - alert: DiskmoorBlocked
        expr: max by (driver, reason) (diskmoor_blocked_seconds{reason!~"NeedsDetach|CreateMayLand"}) > 900
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A request has been blocked for {{ $value | humanizeDuration }} ({{ $labels.reason }}).
          description: Run `diskmoor status` for the object and the next safe step.
          runbook_url: docs/guides/alerts.md#diskmoorblocked

      - alert: DiskmoorThrottled
        expr: sum by (driver) (increase(diskmoor_cloud_requests_total{result="throttled"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The cloud keeps throttling {{ $labels.driver }}.
          description: Attaches are slow. Look for other programs that use the same subscription or identity.
          runbook_url: docs/guides/alerts.md#diskmoorthrottled

      - alert: DiskmoorKubernetesErrors
        expr: sum by (driver, call) (increase(diskmoor_kubernetes_errors_total[5m])) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The controller's {{ $labels.call }} calls to the API server keep failing.
          description: Its log has the cause. Run `diskmoor doctor` to check the CRDs and RBAC.
          runbook_url: docs/guides/alerts.md#diskmoorkuberneteserrors

      - alert: DiskmoorReplicasMissing
        expr: max by (driver) (diskmoor_replicas_missing) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} replicas of {{ $labels.driver }} are missing."
          description: A move or a failover may have to wait for the cloud. Run `diskmoor status` for the disks.
          runbook_url: docs/guides/alerts.md#diskmoorreplicasmissing

      - alert: DiskmoorPodsUnprotected
        expr: max by (driver, reason) (diskmoor_unprotected_pods) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} pods ask for failover and are not protected ({{ $labels.reason }})."
          description: Run `diskmoor protection` for the pods and the step that would protect each.
          runbook_url: docs/guides/alerts.md#diskmoorpodsunprotected

      - alert: DiskmoorNodeStillFenced
        expr: max by (driver) (diskmoor_fenced_nodes) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: A node that was fenced has not been taken back.
          description: It takes no new pods. Restart or remove it. `diskmoor explain node/NAME` says what it waits for.
          runbook_url: docs/guides/alerts.md#diskmoornodestillfenced

      - alert: DiskmoorFailedOver
        expr: sum by (driver) (increase(diskmoor_failovers_total[15m])) > 0
        labels: {severity: info}
        annotations:
          summary: Pods were failed over from a silent node.
          description: Run `kubectl get events -A --field-selector reason=FailedOver` to see which.
          runbook_url: docs/guides/alerts.md#diskmoorfailedover
