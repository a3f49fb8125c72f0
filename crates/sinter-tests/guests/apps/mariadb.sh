#!/bin/bash
# MariaDB from an empty folder to a restart, with InnoDB's native asynchronous I/O.
# case: needs=mariadbd needs=mariadb timeout=90
. "$GUESTS/apps/apps.bash"

ask() { mariadb --no-defaults --host 127.0.0.1 --skip-ssl --batch --skip-column-names --execute "$1"; }

start() {
    mariadbd --no-defaults --user "$(id -un)" --datadir "$PWD/data" --socket "$PWD/socket" --bind-address 127.0.0.1 \
        --skip-grant-tables --innodb-flush-method O_DIRECT --innodb-buffer-pool-size 8M --innodb-log-file-size 8M \
        --innodb-flush-log-at-trx-commit=0 2>>log &
    eventually listens 3306
}

stop() {
    kill $!
    status wait $!
}

mkdir data
start
# The host may deny io_uring, which only the run on Linux would notice.
if command -v sinter >/dev/null; then expect 1 "$(ask 'select @@innodb_use_native_aio')"; fi
# The table is larger than the buffer pool.
ask 'create database test; use test; create table rows_of (id int primary key, text varchar(2000)) engine InnoDB;
    insert into rows_of select seq, repeat(md5(seq), 50) from seq_1_to_6000'
stop
start
ask 'select count(*), sum(crc32(text)) from test.rows_of'
stop
