#!/bin/bash
# cron runs a job that a user has given to the set-group-id `crontab`.
# case: needs=cron needs=crontab root outside notices timeout=60
. "$GUESTS/apps/apps.bash"

# The machine's own jobs must not run.
: >empty
mount --bind empty /etc/crontab
mount -t tmpfs -o mode=755 jobs /etc/cron.d
mount -t tmpfs -o "mode=1730,gid=$(getent group crontab | cut -d: -f3)" jobs /var/spool/cron/crontabs
chmod 777 .

echo "@reboot id -un >$PWD/part && mv $PWD/part $PWD/ran" >job
$RUN setpriv --reuid daemon --regid daemon --clear-groups sh -c 'crontab job && crontab -l'
$RUN "$(command -v cron)" -f &
eventually test -e ran
cat ran
kill $!
status wait $!
