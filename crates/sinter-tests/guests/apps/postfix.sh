#!/bin/bash
# Postfix delivers mail from SMTP, and from a user's `sendmail` by way of the set-group-id `postdrop`.
# case: needs=postfix needs=curl root outside timeout=120
. "$GUESTS/apps/apps.bash"

cp -a /etc/postfix config
mount --bind config /etc/postfix
for folder in /var/spool/postfix /var/lib/postfix /var/mail; do mount -t tmpfs -o mode=755 mail $folder; done
chown postfix /var/lib/postfix
chmod 1777 /var/mail
cp /usr/share/postfix/master.cf.dist config/master.cf
cat >config/main.cf <<END
compatibility_level = 3.6
myhostname = mail.test
mydestination = mail.test
inet_interfaces = 127.0.0.1
inet_protocols = ipv4
alias_maps =
biff = no
smtpd_peername_lookup = no
END
# Postfix waits for files that have just been changed.
postconf -F '*/*/chroot = n'
touch -d yesterday config/*.cf
postfix check >/dev/null 2>&1

$RUN sh -c "$(postconf -h daemon_directory)/master -d; :" 2>log &
eventually listens 25
printf 'Subject: by smtp\r\n\r\nhello\r\n' >letter
fetch smtp://127.0.0.1/client.test --mail-from root@mail.test --mail-rcpt daemon@mail.test --upload-file letter
eventually logged 1 ^Subject /var/mail/daemon
echo 'Subject: by sendmail' | $RUN setpriv --reuid daemon --regid daemon --clear-groups /usr/sbin/sendmail daemon
eventually logged 2 ^Subject /var/mail/daemon
grep ^Subject /var/mail/daemon
