# Writes the fleet's page and metrics as files, from a lake that server.yaml or the jobs fill.
# Build an image in which Laggard is installed, and create the claim. For a lake on S3, change
# LAGGARD_LAKE and put the AWS_* variables in the secret.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: laggard-fleet
spec:
  schedule: "7 * * * *"
  # Overlapping runs are safe, but would do the same work twice.
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 1800
  jobTemplate:
    spec:
      activeDeadlineSeconds: 3300
      backoffLimit: 1
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
          containers:
            - name: fleet
              image: registry.example.com/laggard:latest
              command:
                - laggard
                - fleet
                - --since=7d
                - --html=/data/www/fleet.html
                - --metrics=/data/metrics/laggard.prom
              env:
                - name: LAGGARD_LAKE
                  value: /data/lake
                # Keeps compiled kernels from one run to the next.
                - name: XDG_CACHE_HOME
                  value: /data/cache
              envFrom:
                - secretRef:
                    name: laggard-lake
                    optional: true
              resources:
                requests:
                  cpu: "2"
                  memory: 4Gi
                limits:
                  memory: 8Gi
              securityContext:
                allowPrivilegeEscalation: false
                capabilities:
                  drop: [ALL]
              volumeMounts:
                - name: data
                  mountPath: /data
          volumes:
            - name: data
              persistentVolumeClaim:
                claimName: laggard
