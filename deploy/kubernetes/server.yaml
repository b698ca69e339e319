# Build an image with `pip install '.[serve]'`, create the two claims, and create the secret:
#   kubectl create secret generic laggard --from-literal=LAGGARD_TOKEN=...
# The secret may also hold LAGGARD_WEBHOOK, LAGGARD_URL and, for a lake on S3, the AWS_* variables.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: laggard
spec:
  # Two servers on one root would send every alert twice.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: laggard
  template:
    metadata:
      labels:
        app: laggard
    spec:
      automountServiceAccountToken: false
      # Otherwise the service below would put LAGGARD_* variables of its own in the environment.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
      containers:
        - name: server
          image: registry.example.com/laggard:latest
          command:
            - laggard
            - serve
            - /jobs
            - --host=0.0.0.0
            - --port=8517
            - --allow-host=laggard
            - --allow-host=laggard.$(NAMESPACE).svc
            - --allow-host=laggard.$(NAMESPACE).svc.cluster.local
            - --state=/data/watchers
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.namespace
            - name: LAGGARD_LAKE
              value: /data/lake
            # Keeps compiled kernels from one start to the next.
            - name: XDG_CACHE_HOME
              value: /data/cache
          envFrom:
            - secretRef:
                name: laggard
          ports:
            - name: http
              containerPort: 8517
          # /healthz fails while ingest is behind, which a restart would not help, and the pages are
          # still of use then. So the probes ask only whether it listens, and Prometheus alerts.
          readinessProbe:
            tcpSocket:
              port: http
          livenessProbe:
            tcpSocket:
              port: http
            initialDelaySeconds: 60
          resources:
            requests:
              cpu: "2"
              memory: 2Gi
            limits:
              memory: 8Gi
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /data
            # --capture writes its requests here, and so needs readOnly: false.
            - name: jobs
              mountPath: /jobs
              readOnly: true
      volumes:
        # User 1000 must be able to write to this one, and to read the other.
        - name: data
          persistentVolumeClaim:
            claimName: laggard
        - name: jobs
          persistentVolumeClaim:
            claimName: training-steps
---
apiVersion: v1
kind: Service
metadata:
  name: laggard
spec:
  selector:
    app: laggard
  ports:
    - name: http
      port: 8517
      targetPort: http
