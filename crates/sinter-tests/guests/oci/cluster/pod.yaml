# An application behind a sidecar, to which the node's network plug-in redirects port 8080.
apiVersion: v1
kind: Pod
metadata: {name: web}
spec:
  nodeName: node
  securityContext: {seccompProfile: {type: RuntimeDefault}}
  volumes: [{name: site, emptyDir: {}}]
  initContainers:
    - name: site
      image: localhost/box:1
      command: [sh, -c, "echo hello >/site/index.html"]
      volumeMounts: [{name: site, mountPath: /site}]
  containers:
    - name: app
      image: localhost/box:1
      command: [sh, -c, "touch /tmp/well; echo serving; trap exit TERM; httpd -f -p 127.0.0.1:8080 -h /site & wait"]
      volumeMounts: [{name: site, mountPath: /site}]
      resources: {requests: {cpu: 10m, memory: 32Mi}, limits: {cpu: 900m, memory: 64Mi}}
      readinessProbe: {httpGet: {path: /, port: 8080}, periodSeconds: 20, timeoutSeconds: 60}
      livenessProbe: {exec: {command: [test, -e, /tmp/well]}, periodSeconds: 30, timeoutSeconds: 120, failureThreshold: 1}
    # Like Linkerd's proxy, it has no limit.
    - name: sidecar
      image: localhost/box:1
      command: [sh, -c, 'echo "$CONFIGURATION" >/tmp/cfg; exec haproxy -f /tmp/cfg']
      securityContext: {runAsUser: 1337, allowPrivilegeEscalation: false}
      lifecycle: {preStop: {exec: {command: [kill, -USR1, "1"]}}}
      env:
        - name: CONFIGURATION
          value: |
            global
              maxconn 100
            listen inbound
              mode http
              bind :15006
              timeout connect 1m
              timeout client 1m
              timeout server 1m
              http-response set-header asked-for %[dst_port]
              server app 127.0.0.1:8080
    # It holds 64 MiB, and computes for as long as it may.
    - name: load
      image: localhost/box:1
      command: [sh, -c, "trap exit TERM; dd if=/dev/zero bs=64M count=1 | sleep 9999 & while :; do :; done"]
      resources: {requests: {cpu: 50m, memory: 32Mi}, limits: {cpu: 50m, memory: 128Mi}}
