package dedup

import (
	"strconv"
	"strings"

	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/record"
)

// The encoding of Key is part of the stored format: a change forgets every record.

// MaxKey is the size in bytes of the longest key or subject.
const MaxKey = call.MaxKey

// Key joins parts into one key. Distinct lists of parts give distinct keys,
// whatever bytes they hold: Key("a:b", "c") is not Key("a", "b:c").
func Key(parts ...string) string { return joinParts("", parts) }

// joinParts returns prefix, followed by the Key of parts.
func joinParts(prefix string, parts []string) string {
	size := len(prefix)
	for _, part := range parts {
		size += len(part) + len("999:,")
	}
	var key strings.Builder
	key.Grow(size)
	key.WriteString(prefix)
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

func (g *Guard) storedKey(k record.Kind, key string) string { return g.keyPrefix.Key(k, key) }
