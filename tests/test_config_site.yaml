# 集群配置：所有节点必须一致
ControlMachine: ctl01
ClusterName: 'tianhe_lab'
CraneBaseDir: /var/crane/
CraneCtldForInternalListenPort: 10013
EnableSlurmCompatibleEnv: true
PriorityMaxAge: 7-0
MaintenanceSince: 2026-02-30  # no such day, and not ours to judge
LicenseServer:

TLS:
  Enabled: false
  DomainSuffix: lab.example

Supervisor:
  Path: /opt/csupervisor/bin/csupervisor
  MaxLogFileSize: 50M

Nodes:
  - &cpu_node
    name: "cn[01-32]"
    cpu: 64
    memory: 256G
  - <<: *cpu_node
    name: "gpu[1-4]"
    gres:
      - {name: gpu, type: a100, DeviceFileRegex: "/dev/nvidia[0-7]"}

Partitions:
  - {name: CPU, nodes: "cn[01-32]", priority: 5}
  - {name: GPU, nodes: "gpu[1-4]", priority: 3}
DefaultPartition: CPU

JobLifecycleHook:
  # 作业开始前检查节点
  Prolog: /etc/crane/hooks/health.sh, /etc/crane/hooks/scratch.sh
  Epilog: /etc/crane/hooks/clean.sh  # 清理临时目录
  TaskProlog: /etc/crane/hooks/env.sh
  # TaskEpilog: /etc/crane/hooks/old.sh
  CranectldProlog: /etc/crane/hooks/notify.sh
  PrologFlags: RunInJob
  PrologTimeout: 120
  EpilogTimeout: 300

Plugin:
  Enabled: true
  Plugins:
    - Name: mail
      Config: >
        /etc/crane/mail.yaml
