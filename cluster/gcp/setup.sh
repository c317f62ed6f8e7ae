#!/usr/bin/env bash
# Once per project: the network, the firewall and the accounts of a raytrain cluster.
set -euo pipefail
if [[ $# != 3 || ! $3 =~ ^([0-9]{1,3}\.){3}[0-9]{1,3}/(1[6-9]|2[0-9]|3[0-2])$ ]]; then
  echo "usage: $0 PROJECT BUCKET SSH_FROM" >&2
  echo "SSH_FROM is an IPv4 range from /16 to /32 that may use SSH, such as 203.0.113.7/32." >&2
  exit 2
fi
project=$1 bucket=${2#gs://} ssh_from=$3
region=us-central1 # as in cluster.yaml
nodes=10.80.0.0/20
export CLOUDSDK_CORE_PROJECT=$project

gcloud services enable {cloudresourcemanager,compute,iam}.googleapis.com

# A new network lets nothing in but what these rules name.
gcloud compute networks create raytrain --subnet-mode=custom
gcloud compute networks subnets create raytrain --network=raytrain --region=$region --range=$nodes
gcloud compute firewall-rules create raytrain-nodes --network=raytrain \
  --allow=tcp,udp,icmp --source-ranges=$nodes
gcloud compute firewall-rules create raytrain-ssh --network=raytrain \
  --allow=tcp:22 --source-ranges="$ssh_from"

# The second is the account that Ray gives every head. pyarrow reads the bucket's own metadata
# as well as its objects, which Ray's roles for that account do not allow.
for name in raytrain-worker ray-autoscaler-sa-v1; do
  email=$name@$project.iam.gserviceaccount.com
  if ! gcloud iam service-accounts describe "$email" &>/dev/null; then
    gcloud iam service-accounts create $name
    sleep 20 # a new account cannot be given a role at once
  fi
  for role in objectAdmin legacyBucketReader; do
    gcloud storage buckets add-iam-policy-binding "gs://$bucket" \
      --member="serviceAccount:$email" --role=roles/storage.$role
  done
done
