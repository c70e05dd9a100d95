# Prometheus rules for one cluster, scraped as the job "hdtx".
groups:
  - name: hdtx
    rules:
      - alert: HdtxProcessDown
        expr: up{job="hdtx"} == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} does not answer. See its journal."}
      - alert: HdtxDataUnavailable
        expr: max(hdtx_cluster_partitions_unavailable) > 0
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "Some partitions have no replica that is up. Restart the memory nodes that hdtx status shows as down."}
      - alert: HdtxEtcdUnreachable
        expr: hdtx_etcd_up == 0
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} cannot read etcd. Transactions stop without it."}
      - alert: HdtxRecoveryStuck
        expr: max(hdtx_cluster_active) == 0 and max(hdtx_cluster_compute_nodes) > 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "An epoch change has not ended. The compute nodes' logs name the obstacle."}
      - alert: HdtxReplicasMissing
        expr: max(hdtx_cluster_partitions_degraded) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Some partitions lack a replica. Restart or add a memory node."}
      - alert: HdtxMemoryNodeDown
        expr: max(hdtx_cluster_memory_nodes_down) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "A memory node is left out of the cluster. Restart it or drain it."}
      - alert: HdtxNoComputeNode
        expr: max(hdtx_cluster_compute_nodes) == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "No compute node is running, so nothing is recovered or rebuilt."}
      - alert: HdtxEpochsChurning
        expr: max(delta(hdtx_cluster_epoch[10m])) > 20
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Epochs keep changing. Look for a node that restarts, or a link that drops."}
      - alert: HdtxPoolNearlyFull
        expr: max(hdtx_pool_touched_bytes / hdtx_pool_bytes) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "Over 90% of the pool has been used. Add a memory node, unless hdtx check shows that much is free again."}
      - alert: HdtxCorruptionRepaired
        expr: increase(hdtx_repairs_total[1h]) > 0
        for: 0s
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} repaired a corrupt object. Run hdtx check, and test the memory nodes' hardware."}
      - alert: HdtxClientsNearLimit
        expr: hdtx_redis_clients / hdtx_redis_max_clients > 0.9
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.instance }} is close to max-clients."}
