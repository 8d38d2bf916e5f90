#!/usr/bin/env bash
# Makes the files beside it. The keys guard nothing: they are here because ring cannot generate or write these forms.
set -euo pipefail
cd "$(dirname "$0")"

authority() { openssl req -x509 -new -key "$1" -subj "/CN=$2" -days 36500 -out "$2.crt"; }

openssl genrsa -traditional -out rsa.pkcs1.key 2048
openssl pkey -in rsa.pkcs1.key -out rsa.pkcs8.key
authority rsa.pkcs1.key rsa

# `ecparam` writes a block of parameters before the key.
openssl ecparam -name prime256v1 -genkey -out p256.sec1.key
openssl pkey -in p256.sec1.key -out p256.pkcs8.key
openssl ec -in p256.sec1.key -no_public -out p256.bare.key
openssl pkey -in p256.sec1.key -aes128 -passout pass:secret -out p256.encrypted.key
authority p256.sec1.key p256

openssl ecparam -name secp384r1 -genkey -noout -out p384.sec1.key
authority p384.sec1.key p384

openssl ecparam -name secp521r1 -genkey -noout -out p521.sec1.key

openssl genpkey -algorithm ed25519 -out ed25519.pkcs8.key
authority ed25519.pkcs8.key ed25519

# It asks for more than a signer may grant, with a key that no signer here could hold.
openssl req -new -key p521.sec1.key -utf8 -out greedy.csr \
    -subj '/CN=first/O=ops/emailAddress=zoe@example.com/O=dev/UID=0/OU=lab/CN=zoë/C=NZ' \
    -addext 'subjectAltName=URI:spiffe://example.com/zoe,IP:192.0.2.7,IP:2001:db8::7,email:zoe@example.com,DNS:zoe.example.com,RID:1.2.3' \
    -addext 'basicConstraints=critical,CA:TRUE' -addext '1.2.3.4=ASN1:UTF8String:unknown'
