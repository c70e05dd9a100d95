# Settings for every hdtx command on this host. Each key is a flag: see `hdtx COMMAND --help`.
# As it stands, this file suits a cluster on one host. /usr/share/doc/hdtx/cluster.md has one for three.

etcd: [http://127.0.0.1:2379]
# etcd-ca: /etc/hdtx/etcd-ca.pem
# etcd-cert: /etc/hdtx/etcd-client.pem
# etcd-key: /etc/hdtx/etcd-client.key

# The same on every host. Whoever has it can read and write all data.
secret-file: /etc/hdtx/secret

memnode:
  # Where compute nodes reach this node. With verbs, an address of the RDMA port.
  listen: 127.0.0.1:7400
  # tcp or verbs, and disk, pmem or memory. Both are the same on every node.
  fabric: tcp
  durability: disk
  # The pool is held in RAM.
  size: 1GiB
  metrics-listen: 127.0.0.1:7401

serve:
  # Any address but loopback needs a password.
  listen: 127.0.0.1:6379
  # password-file: /etc/hdtx/redis-password
  # tls-cert: /etc/hdtx/serve.pem
  # tls-key: /etc/hdtx/serve.key
  metrics-listen: 127.0.0.1:7402
