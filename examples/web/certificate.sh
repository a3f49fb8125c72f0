#!/bin/sh
# Makes a self-signed certificate for localhost in state/, unless there is one.
set -eu
mkdir -p state
[ -e state/certificate.pem ] || openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 365 \
    -subj /CN=localhost -addext subjectAltName=DNS:localhost -keyout state/key.pem -out state/certificate.pem
