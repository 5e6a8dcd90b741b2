package mysql

import (
	"encoding/base64"
	"encoding/hex"
	"strconv"
	"strings"
	"time"

	"github.com/dedup/dedup/backend/internal/sqlstore"
	"github.com/dedup/dedup/backend/storekit"
)

// The arguments of a batch are written into its statements' text. A prepared statement would cost a round trip for each size of
// batch, and cannot share a request with others. These literals need no escapes, so they mean
// the same under any sql_mode and character set.

const (
	// now is the start of the statement. It is in UTC, so no time zone or daylight saving can move it.
	now = `UTC_TIMESTAMP(6)`
	// longAgo is the expiry of a row that holds no record.
	longAgo = `'2000-01-01'`
)

// minBase64 is the size from which a value's bytes on the link matter. Hex doubles them, and base64 adds a third.
const minBase64 = 1 << 10

// bytesLiteral gives NULL for nil.
func bytesLiteral(b []byte) string {
	if b == nil {
		return "NULL"
	}
	if len(b) >= minBase64 {
		return "FROM_BASE64('" + base64.StdEncoding.EncodeToString(b) + "')"
	}
	return "X'" + hex.EncodeToString(b) + "'"
}

// keyLiteral keeps a key readable in the server's logs. A valid store key needs no escapes, but
// the purger also meets keys that other programs have put into the table, and those are written as bytes.
func keyLiteral(key string) string {
	if strings.ContainsFunc(key, func(r rune) bool { return r < '-' || r > 'z' || r == '\\' }) {
		return bytesLiteral([]byte(key))
	}
	return "_binary'" + key + "'"
}

func expiryLiteral(op *storekit.Op) string {
	if date, isFixed := fixedExpiry(op); isFixed {
		return date
	}
	return now + "+INTERVAL " + strconv.FormatInt(microseconds(op.TTL), 10) + " MICROSECOND"
}

// fixedExpiry returns the literal of an expiry that does not depend on the time. A TTL of 0 stands for no record.
func fixedExpiry(op *storekit.Op) (date string, isFixed bool) {
	switch {
	case op.TTL == 0:
		return longAgo, true
	case sqlstore.IsListed(op.Key, op.TTL):
		return listedExpiry, true
	}
	return "", false
}

// microseconds rounds up, because a record must never expire early.
func microseconds(ttl time.Duration) int64 { return int64((ttl-1)/time.Microsecond) + 1 }

// joinEach writes each item with format, and separator between them.
func joinEach[T any](items []T, separator string, format func(T) string) string {
	texts := make([]string, len(items))
	for i, item := range items {
		texts[i] = format(item)
	}
	return strings.Join(texts, separator)
}
