package dedup

import (
	"crypto/sha256"
	"encoding/base64"
	"strconv"
	"strings"
)

// Everything here is part of the stored format: a change forgets every record.

// MaxKey is the size in bytes of the longest key or subject.
const MaxKey = 64 << 10

// Key joins parts into one key. Distinct lists of parts give distinct keys,
// whatever bytes they hold: Key("a:b", "c") is not Key("a", "b:c").
func Key(parts ...string) string {
	size := 0
	for _, part := range parts {
		size += len(part) + len("999:,")
	}
	var key strings.Builder
	key.Grow(size)
	for _, part := range parts {
		key.WriteString(strconv.Itoa(len(part)))
		key.WriteByte(':')
		key.WriteString(part)
		key.WriteByte(',')
	}
	return key.String()
}

func checkKey(what, key string) error {
	if key == "" {
		return invalid("the %s is empty", what)
	}
	if len(key) > MaxKey {
		return invalid("the %s has %d bytes, and the limit is %d", what, len(key), MaxKey)
	}
	return nil
}

// A kind keeps one method's records apart from another's.
type kind byte

const (
	kindLock  kind = 'l'
	kindToken kind = 't'
	kindDo    kind = 'd'
	kindState kind = 's'
	kindPing  kind = 'p' // read, and never written
)

func keyPrefix(namespace string) string {
	// A store's keys start with a letter or a digit. No namespace has a colon,
	// so the longer form is nobody else's.
	if strings.ContainsAny(namespace[:1], "_.-") {
		return "0:" + namespace + ":"
	}
	return namespace + ":"
}

// storedKey hashes the caller's key, so that any bytes work on any store and
// nothing secret stands in it.
func (g *Guard) storedKey(k kind, key string) string {
	sum := sha256.Sum256([]byte(key))
	b := append(make([]byte, 0, 96), g.keyPrefix...)
	b = append(b, byte(k), ':')
	return string(base64.RawURLEncoding.AppendEncode(b, sum[:16]))
}
