# An on-demand head, and 0 to 8 spot workers with one L4 GPU each.
# Run setup.sh, replace YOUR_PROJECT, and run from the root of the checkout:
#   ray up cluster/gcp/cluster.yaml
cluster_name: raytrain
auth_mode: token # `ray up` sends your ~/.ray/auth_token to the nodes over SSH
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: gcp
  project_id: YOUR_PROJECT
  region: us-central1
  availability_zone: us-central1-a
  cache_stopped_nodes: false # a stopped node's disk is still billed
auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # it runs the driver, and no training
    node_config:
      machineType: n2-standard-4
      <<: &every_node
        # Ray sets no firewall rule. Left to itself it takes the region's first subnet, and a
        # project's default network opens SSH to the whole internet.
        networkInterfaces:
          - subnetwork: regions/us-central1/subnetworks/raytrain
            accessConfigs: [{name: external, type: ONE_TO_ONE_NAT}]
        disks:
          - boot: true
            autoDelete: true
            initializeParams:
              diskSizeGb: 150
              diskType: zones/us-central1-a/diskTypes/pd-balanced
              sourceImage: projects/deeplearning-platform-release/global/images/family/common-cu129-ubuntu-2204-nvidia-580
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1, "accelerator_type:L4": 1}
    node_config:
      machineType: g2-standard-8 # the GPU is part of the type
      scheduling:
        provisioningModel: SPOT
        instanceTerminationAction: DELETE
        onHostMaintenance: TERMINATE
        automaticRestart: false
      # Ray gives workers no account, and so no way into the bucket.
      serviceAccounts:
        - email: raytrain-worker@YOUR_PROJECT.iam.gserviceaccount.com
          scopes: ["https://www.googleapis.com/auth/devstorage.read_write"]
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
  - bash ~/checkout/cluster/install.sh cryptography google-api-python-client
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
