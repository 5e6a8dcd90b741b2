package dedup_test

import (
	"encoding/hex"
	"errors"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
)

// These constants are format version 1 as docs/storage-format.md gives it. Users
// have such records in their stores: never change one to make a test pass.
const (
	goldenKey   = "order-42"
	goldenToken = "AAECAwQFBgcICQoLDA0ODxARAAAABJPg" // the subject is goldenKey

	storedLock  = "dedup:l:O_ixV8Qjju_lrkpm7Kgcaw"
	storedDo    = "dedup:d:O_ixV8Qjju_lrkpm7Kgcaw"
	storedState = "dedup:s:O_ixV8Qjju_lrkpm7Kgcaw"
	storedToken = "dedup:t:fVTQ22r-2NtuM1XNIhAadA"

	// In a record that the Guard writes, any bytes match these.
	anyNonce = "a0a1a2a3a4a5a6a7a8a9aaabacadaeaf"
	anyStep  = "b0b1b2b3b4b5b6b7"

	bodyHash = "230d8358dc8e8890b4c58deeb62912ee" // the fingerprint "body"
)

var body = dedup.Fingerprint([]byte("body"))

var goldenRecords = map[string]struct {
	key, value string
	write      func(w *world) error // ends with the write of this record
	read       func(w *world)
}{
	"lock": {
		storedLock, "01 43" + anyNonce + "0000000007d0",
		func(w *world) error { return errOf(w.g.Acquire(w.ctx, goldenKey)) },
		func(w *world) { w.wantHeld(goldenKey, true) },
	},
	"running": {
		storedDo, "01 43" + anyNonce + "000000007530" + bodyHash,
		func(w *world) error {
			_, _ = w.g.Once(w.ctx, goldenKey, takes(0, errWork), body)
			return nil
		},
		func(w *world) { w.want(errOf(w.g.Once(w.ctx, goldenKey, nothing, body)), dedup.ErrInFlight) },
	},
	"result": {
		storedDo, "01 52" + anyNonce + "10" + bodyHash + "226f6b22",
		func(w *world) error { return errOf(dedup.Do(w.ctx, w.g, goldenKey, returns("ok"), body)) },
		func(w *world) { w.wantResult(dedup.Do(w.ctx, w.g, goldenKey, returns(""), body))(replayed("ok")) },
	},
	"done without a result": {
		storedDo, "01 44" + anyNonce + "00",
		func(w *world) error { return errOf(w.g.Once(w.ctx, goldenKey, nothing)) },
		func(w *world) { w.want(errOf(dedup.Do(w.ctx, w.g, goldenKey, returns(""))), dedup.ErrNoResult) },
	},
	"issued token": {
		storedToken, "01 49",
		func(w *world) error { return errOf(w.g.Issue(w.ctx, goldenKey)) },
		func(w *world) { must(w, w.g.Consume(w.ctx, goldenKey, goldenToken)) },
	},
	"used token": {
		storedToken, "01 55" + anyNonce,
		func(w *world) error { return w.g.Consume(w.ctx, "ann", w.issue()) },
		func(w *world) { w.want(w.g.Consume(w.ctx, goldenKey, goldenToken), dedup.ErrDuplicate) },
	},
	"state": {
		storedState, "01 53 0000000000000002" + anyStep + anyStep + "70616964",
		func(w *world) error {
			return errors.Join(w.g.Transition(w.ctx, goldenKey, "", "new"), w.g.Transition(w.ctx, goldenKey, "new", "paid"))
		},
		func(w *world) { must(w, w.g.Transition(w.ctx, goldenKey, "paid", "shipped")) },
	},
}

func fromHex(t *testing.T, text string) []byte {
	t.Helper()
	value, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	must(t, err)
	return value
}

func (w *world) plant(key, hexValue string) {
	w.Helper()
	must(w, errOf(w.store.Create(w.ctx, key, fromHex(w.T, hexValue), time.Hour)))
}

func TestGoldenRecordsAreRead(t *testing.T) {
	for name, golden := range goldenRecords {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				w.plant(golden.key, golden.value)
				golden.read(w)
			})
		})
	}
}

func TestGoldenRecordsAreWritten(t *testing.T) {
	wildcards := strings.NewReplacer(" ", "", anyNonce, ".{32}", anyStep, ".{16}")
	for name, golden := range goldenRecords {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				must(w, golden.write(w))
				writes := append(w.net.sent("Create"), w.net.sent("Swap")...)
				last := writes[len(writes)-1]
				if got := hex.EncodeToString(last.value); !regexp.MustCompile("^" + wildcards.Replace(golden.value) + "$").MatchString(got) {
					w.Errorf("wrote %s, want %s", got, golden.value)
				}
				if last.key != golden.key && golden.key != storedToken { // a token is random
					w.Errorf("wrote to %s, want %s", last.key, golden.key)
				}
			})
		})
	}
}

func TestGoldenKeys(t *testing.T) {
	if got, want := dedup.Key("http", "", "请"), "4:http,0:,3:请,"; got != want {
		t.Errorf("Key = %q, want %q", got, want)
	}
	got := keyOf(t, struct {
		Text   string         `dedup:"g"`
		Time   time.Time      `dedup:"f"`
		List   []float64      `dedup:"e"`
		Map    map[string]int `dedup:"d"`
		Struct account        `dedup:"c"`
		Nil    *int           `dedup:"b"`
		Bool   bool           `dedup:"a"`
	}{"x", time.Unix(0, 5e8), []float64{-1.5}, map[string]int{"k": 1}, account{7}, nil, true})
	const want = "1:p,1:a,5:btrue,1:b,1:z,1:c,11:m2:id,2:n7,,1:d,11:m2:sk,2:n1,,1:e,9:l5:n-1.5,,1:f,23:t1970-01-01T00:00:00.5Z,1:g,2:sx,"
	if got != want {
		t.Errorf("KeyOf = %q, want %q", got, want)
	}
	inWorld(t, func(w *world) {
		w.plant(strings.Replace(storedLock, "dedup", "0:_shop", 1), goldenRecords["lock"].value)
		w.want(errOf(storetest.New(w, w.store, dedup.WithNamespace("_shop")).Acquire(w.ctx, goldenKey)), dedup.ErrDuplicate)
	})
}

func TestUnreadableRecordIsAnErrorAndStays(t *testing.T) {
	for value, cause := range map[string]string{"02 43" + anyNonce + "0000000007d0": "format version 2", "01": "malformed", "01 43 00": "malformed"} {
		inWorld(t, func(w *world) {
			for _, key := range []string{storedLock, storedDo, storedState, storedToken} {
				w.plant(key, value)
			}
			calls := keyedCalls(w.ctx, w.g, goldenKey)
			delete(calls, "Issue")
			calls["Consume"] = func() error { return w.g.Consume(w.ctx, goldenKey, goldenToken) }
			for range 2 {
				for name, call := range calls {
					// A caller that goes on after ErrUnavailable would take the record for absent.
					if err := call(); err == nil || !strings.Contains(err.Error(), cause) || errors.Is(err, dedup.ErrUnavailable) {
						w.Errorf("%s = %v, want %q", name, err, cause)
					}
				}
			}
		})
	}
}
