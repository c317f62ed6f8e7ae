# An on-demand head, and 0 to 8 spot workers with one L4 GPU each.
# Deploy setup.yaml, replace YOUR_SECURITY_GROUP, and run from the root of the checkout:
#   ray up cluster/aws/cluster.yaml
cluster_name: raytrain
auth_mode: token # `ray up` sends your ~/.ray/auth_token to the nodes over SSH
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a,us-west-2b,us-west-2c
  cache_stopped_nodes: false # a stopped node's disk is still billed
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it runs the driver, and no training
    node_config:
      InstanceType: m6i.xlarge
      IamInstanceProfile: {Name: raytrain-head}
      <<: &every_node
        # Without a group of ours, Ray makes one that opens SSH to the whole internet.
        SecurityGroupIds: [YOUR_SECURITY_GROUP]
        ImageId: resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-22.04/latest/ami-id
        MetadataOptions: {HttpTokens: required}
        BlockDeviceMappings:
          - DeviceName: /dev/sda1
            Ebs: {VolumeSize: 150, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1, "accelerator_type:L4": 1}
    node_config:
      InstanceType: g6.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      # Ray gives workers no role, and so no way into the bucket.
      IamInstanceProfile: {Name: raytrain-worker}
      <<: *every_node

# Relative to the folder that `ray up` runs in. They are listed so that nothing else is uploaded.
file_mounts:
  ~/checkout/README.md: README.md
  ~/checkout/cluster/install.sh: cluster/install.sh
  ~/checkout/constraints.txt: constraints.txt
  ~/checkout/pyproject.toml: pyproject.toml
  ~/checkout/raytrain: raytrain
  ~/checkout/tune_spaces: tune_spaces
rsync_exclude: ["**/__pycache__"]

# Add your task's packages to this line.
setup_commands:
  - bash ~/checkout/cluster/install.sh boto3
head_setup_commands: []
worker_setup_commands: []

# `ray up` repeats these on a running node, and sets OMP_NUM_THREADS=1, which workers would inherit.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; unset OMP_NUM_THREADS;
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; unset OMP_NUM_THREADS; ray start --address=$RAY_HEAD_IP:6379
