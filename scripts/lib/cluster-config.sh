# shellcheck shell=bash
# Writes the credentials and the settings that the node's daemons read.
# shellcheck source=scripts/lib/cluster-layout.sh
source "$(dirname "${BASH_SOURCE[0]}")/cluster-layout.sh"

write_config() (
  umask 077
  if ((node == 1)); then write_credentials; else copy_credentials; fi
  write_containerd_config
  write_kubelet_config
)

# One key serves as authority, server key and service account signer. The server has a certificate
# of its own because strict clients refuse an authority's in that place.
write_credentials() {
  openssl ecparam -name prime256v1 -genkey -noout -out "$cluster_dir/tls.key"
  openssl req -x509 -new -days 365 -subj /CN=plimsoll-cluster -key "$cluster_dir/tls.key" -out "$cluster_dir/ca.crt"
  local names=IP:127.0.0.1,IP:${node_ips[0]},IP:10.96.0.1,IP:fd00:96::1,DNS:kubernetes.default.svc
  openssl req -new -subj /CN=kube-apiserver -key "$cluster_dir/tls.key" |
    openssl x509 -req -days 365 -set_serial 1 -CA "$cluster_dir/ca.crt" -CAkey "$cluster_dir/tls.key" \
      -extfile <(echo "subjectAltName=$names") \
      -out "$cluster_dir/tls.crt" 2>"$cluster_dir/log/openssl.log"

  local token
  token=$(openssl rand -hex 16)
  echo "$token,admin,admin,system:masters" >"$cluster_dir/tokens.csv"
  cat >"$cluster_dir/kubeconfig" <<END
apiVersion: v1
kind: Config
clusters: [{name: local, cluster: {server: "https://127.0.0.1:6443", certificate-authority: "$cluster_dir/ca.crt"}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: local, context: {cluster: local, user: admin}}]
current-context: local
END
}

copy_credentials() {
  sed "s|127.0.0.1|$(url_host "${node_ips[0]%2}1")|" "$cluster_dir/../kubeconfig" >"$cluster_dir/kubeconfig"
}

write_containerd_config() {
  cat >"$cluster_dir/containerd.toml" <<END
version = 2
root = "$cluster_dir/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "$pause_image"
  restrict_oom_score_adj = true
  disable_apparmor = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "$cni_plugins"
    conf_dir = "$cluster_dir/cni"
END
  mkdir "$cluster_dir/cni"
  local ranges routes
  ranges=$(printf '[{"subnet": "%s"}],' "${pod_networks[@]}")
  routes=$(printf '{"dst": "%s"},' "${default_routes[@]}")
  cat >"$cluster_dir/cni/10-pods.conflist" <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [{
  "type": "bridge", "bridge": "cni0", "isGateway": true, "hairpinMode": true,
  "ipam": {"type": "host-local", "ranges": [${ranges%,}], "routes": [${routes%,}]}
}]}
END
}

write_kubelet_config() {
  cat >"$cluster_dir/kubelet.yaml" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix://$containerd_socket
cgroupDriver: cgroupfs
cgroupRoot: /$cluster_cgroup
failSwapOn: false
# There is no DNS. Naming the pod itself makes look-ups fail at once, and spares each pod a warning.
clusterDNS: [127.0.0.1]
resolvConf: ""
podLogsDir: "$cluster_dir/pod-logs"
volumePluginDir: "$cluster_dir/volume-plugins"
# No image can be pulled again, and a full disk on the host is not the pods' doing.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
END
  ((node == 1)) || echo 'registerWithTaints: [{key: spare, effect: NoSchedule}]' >>"$cluster_dir/kubelet.yaml"
  local backoff=${CLUSTER_RESTART_BACKOFF:-2s}
  [[ $backoff =~ ^(default|([1-9][0-9]?|[12][0-9][0-9]|300)s)$ ]] ||
    die "CLUSTER_RESTART_BACKOFF is '$backoff'; it must be 1s to 300s, or default"
  [[ $backoff == default ]] || cat >>"$cluster_dir/kubelet.yaml" <<END
featureGates: {KubeletCrashLoopBackOffMax: true}
crashLoopBackOff: {maxContainerRestartPeriod: $backoff}
END
}
