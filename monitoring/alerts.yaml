# Prometheus alert rules for quorumd. They expect its metrics under job="quorumd". docs/runbook.md has the remedies.
groups:
  - name: quorumd
    rules:
      - alert: QuorumdDown
        expr: up{job="quorumd"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The agent on {{ $labels.instance }} does not answer, so nothing heals that node.

      - alert: QuorumdNoQuorum
        expr: quorumd_blocker{code="no-quorum"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is outside any quorum."

      - alert: QuorumdSplitCluster
        expr: quorumd_blocker{code="split-cluster"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} reaches more than one cluster."

      - alert: QuorumdBlocked
        # Summed over the codes, so that a node which alternates between two of them still counts.
        expr: sum without (code) (quorumd_blocker{code!~"no-quorum|split-cluster|cluster-full|retired"}) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not a healthy voter. `quorumd status` says why."

      - alert: QuorumdClusterDegraded
        expr: quorumd_cluster_blocker{code=~"degraded|denied|wrong-ca|unreadable-report"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} sees a voter that is down or missing, or a change that is stuck."

      - alert: QuorumdChangeNotTaken
        expr: quorumd_cluster_blocker{code=~"trial-failed|held-back"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} sees a flag, a binary or a CA that failed its trial or is held back."

      - alert: QuorumdEtcdAlarm
        expr: quorumd_etcd_alarm == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: etcd has raised {{ $labels.alarm }}, and takes no writes.

      - alert: QuorumdDiskFilling
        # A defragmentation needs room for a second copy of the database.
        expr: |
          quorumd_disk_free_bytes < clamp_max(0.15 * quorumd_disk_size_bytes, 4 * 2^30)
          or quorumd_disk_free_bytes < quorumd_database_size_bytes + 128 * 2^20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: etcd's disk on {{ $labels.instance }} is nearly full.

      - alert: QuorumdQuotaFilling
        expr: quorumd_database_size_bytes > 0.8 * quorumd_database_quota_bytes
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The database on {{ $labels.instance }} has over 80% of its quota.

      - alert: QuorumdSnapshotStale
        expr: quorumd_snapshot_age_seconds > 2 * quorumd_snapshot_interval_seconds
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} knows of no recent {{ $labels.store }} snapshot."

      - alert: QuorumdCaExpiring
        expr: quorumd_certificate_expiry_timestamp_seconds{certificate=~".*-ca"} - time() < 90 * 86400
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.certificate }} ends within 90 days.

      - alert: QuorumdCertificateNotRenewed
        # A renewal is due at half of the lifetime. Lower this if certificates.lifetime is under two days.
        expr: quorumd_certificate_expiry_timestamp_seconds{certificate!~".*-ca"} - time() < 86400
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The {{ $labels.certificate }} certificate of {{ $labels.instance }} ends within a day.

      - alert: QuorumdMembersFlapping
        # A joiner replaces a member in its first second, before any scrape. So a series that is new counts too.
        expr: |
          sum by (job) (
            (quorumd_membership_actions_total{action="replace", result="ok"}
              unless quorumd_membership_actions_total{action="replace", result="ok"} offset 1h)
            or increase(quorumd_membership_actions_total{action="replace", result="ok"}[1h])
          ) > 2
        labels: {severity: warning}
        annotations:
          summary: Members were replaced more than twice in an hour.

      - alert: QuorumdKubernetesDown
        expr: quorumd_kubernetes_ready == 0 or quorumd_kubernetes_blocker{code="degraded"}
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A program of Kubernetes's does not serve on {{ $labels.instance }}. `quorumd status` says why.
