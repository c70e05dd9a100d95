# scripts/package sets the variables.
name: hdtx
arch: ${PACKAGE_ARCH}
version: ${PACKAGE_VERSION}
version_schema: none
section: database
priority: optional
maintainer: The hdtx authors
description: |-
  Replicated, strictly serializable transactions on RDMA disaggregated memory
  Memory nodes, a Redis front end, benchmarks and operating tools.
depends: ["${PACKAGE_LIBC}", passwd]
recommends: [libibverbs1, librdmacm1, ibverbs-providers]
suggests: [etcd-server]
umask: 0o022
contents:
  - {src: "${PACKAGE_STAGE}/bin/hdtx", dst: /usr/bin/hdtx, expand: true, file_info: {mode: 0755}}
  - {src: "${PACKAGE_STAGE}/completion.bash", dst: /usr/share/bash-completion/completions/hdtx, expand: true}
  - {src: deploy/systemd/*.service, dst: /lib/systemd/system/}
  - {src: deploy/hdtx.yaml, dst: /etc/hdtx/hdtx.yaml, type: config|noreplace}
  - {src: deploy/memnode-b.env, dst: /usr/share/hdtx/memnode-b.env}
  - {src: deploy/monitoring/*, dst: /usr/share/hdtx/}
  - {src: scripts/setup-softroce, dst: /usr/share/hdtx/setup-softroce}
  - {src: docs/*.md, dst: /usr/share/doc/hdtx/}
scripts:
  postinstall: deploy/package/postinst
  preremove: deploy/package/prerm
  postremove: deploy/package/postrm
