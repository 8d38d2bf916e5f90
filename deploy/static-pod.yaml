# shoal as a static pod, beside the kube-controller-manager of a kubeadm cluster. Apply rbac.yaml, set the image, and
# copy this to /etc/kubernetes/manifests/shoal.yaml on each control-plane node. It stands by until `shoal takeover`.
apiVersion: v1
kind: Pod
metadata:
  name: shoal
  namespace: kube-system
  labels: {app.kubernetes.io/name: shoal, component: shoal, tier: control-plane}
spec:
  hostNetwork: true
  priorityClassName: system-node-critical
  priority: 2000001000
  securityContext:
    # Only root may read the kubeconfig and the keys.
    runAsUser: 0
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: shoal
      image: shoal:0.1.0
      args:
        - standalone
        - --standby
        # The control-plane nodes must be able to reach each other on this port. If the kubeconfig names a loopback
        # address, add --advertise-address=$(HOST_IP).
        - --listen=:7443
        - --metrics-listen=127.0.0.1:10357
        # kube-controller-manager has the usual one.
        - --secure-port=0
        - --kubeconfig=/etc/kubernetes/controller-manager.conf
        - --root-ca-file=/etc/kubernetes/pki/ca.crt
        - --cluster-signing-cert-file=/etc/kubernetes/pki/ca.crt
        - --cluster-signing-key-file=/etc/kubernetes/pki/ca.key
        - --service-account-private-key-file=/etc/kubernetes/pki/sa.key
        - --controllers=*,bootstrapsigner,tokencleaner
        # Add what else kube-controller-manager.yaml has, such as --allocate-node-cidrs and --cluster-cidr.
      env:
        - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
      resources:
        requests: {cpu: 200m, memory: 128Mi}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      readinessProbe:
        httpGet: {host: 127.0.0.1, port: 10357, path: /readyz}
        timeoutSeconds: 5
      livenessProbe:
        httpGet: {host: 127.0.0.1, port: 10357, path: /healthz}
        timeoutSeconds: 10
        failureThreshold: 6
      volumeMounts:
        - {name: kubeconfig, mountPath: /etc/kubernetes/controller-manager.conf, readOnly: true}
        - {name: ca-certificate, mountPath: /etc/kubernetes/pki/ca.crt, readOnly: true}
        - {name: ca-key, mountPath: /etc/kubernetes/pki/ca.key, readOnly: true}
        - {name: token-key, mountPath: /etc/kubernetes/pki/sa.key, readOnly: true}
  volumes:
    - {name: kubeconfig, hostPath: {path: /etc/kubernetes/controller-manager.conf, type: File}}
    - {name: ca-certificate, hostPath: {path: /etc/kubernetes/pki/ca.crt, type: File}}
    - {name: ca-key, hostPath: {path: /etc/kubernetes/pki/ca.key, type: File}}
    - {name: token-key, hostPath: {path: /etc/kubernetes/pki/sa.key, type: File}}
