package dedup

import (
	"bytes"
	"strings"
	"testing"
	"time"
)

// Whatever stands in a store is refused, or read as exactly what it says.
func FuzzRecords(f *testing.F) {
	for _, seed := range [][]byte{
		workRecord{tag: tagClaim, horizon: time.Second, fingerprint: fingerprintOf([]byte("f"))}.encode(),
		workRecord{tag: tagResult, result: []byte(`"ok"`)}.encode(),
		workRecord{tag: tagDone}.encode(),
		stateRecord{steps: 2, trail: make([]stepID, 2), state: "paid"}.encode(),
		stateRecord{steps: 1 << 63, trail: make([]stepID, trailLength), state: "x"}.encode(),
		usedRecord(nonce{}), issuedRecord(), {2, 'C'}, {1},
		append([]byte{1, 'C'}, bytes.Repeat([]byte{0xff}, nonceSize+millisSize)...),
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, value []byte) {
		if r, err := decodeWork(value); err == nil && (!bytes.Equal(r.encode(), value) || r.horizon < 0) {
			t.Errorf("%x was read as %+v", value, r)
		}
		if r, err := decodeState(value); err == nil && value != nil && !bytes.Equal(r.encode(), value) {
			t.Errorf("%x was read as %+v", value, r)
		}
		if checkUsed(value) == nil && !bytes.Equal(usedRecord(nonce(value[headerSize:])), value) {
			t.Errorf("%x was read as a used token", value)
		}
	})
}

// A client chooses its token's TTL, and so that of the record which Consume would write.
func FuzzToken(f *testing.F) {
	for _, seed := range []string{newToken(time.Minute), strings.Repeat("_", 32), strings.Repeat("A", 32), strings.Repeat("A", 28) + "B\r\n\n", ""} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, token string) {
		if ttl, ok := tokenTTL(token); ok && (ttl <= 0 || ttl > maxDuration || newToken(ttl)[24:] != token[24:]) {
			t.Errorf("%q has a TTL of %v", token, ttl)
		}
	})
}
