package dedup_test

import (
	"context"
	"encoding/hex"
	"errors"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/golden"
	"github.com/dedup/dedup/internal/storetest"
)

// goldenWrites has, for each golden record, calls that end with the write of that record.
var goldenWrites = map[string]func(w *world) error{
	"lock": func(w *world) error { return errOf(w.g.Acquire(w.ctx, golden.Key)) },
	"running": func(w *world) error {
		_, _ = w.g.Once(w.ctx, golden.Key, takes(0, errWork), golden.Body)
		return nil
	},
	"result":                func(w *world) error { return errOf(dedup.Do(w.ctx, w.g, golden.Key, returns("ok"), golden.Body)) },
	"done without a result": func(w *world) error { return errOf(w.g.Once(w.ctx, golden.Key, nothing)) },
	"final error": func(w *world) error {
		_, _ = w.g.Once(w.ctx, golden.Key, takes(0, errNoFunds), golden.Body)
		return nil
	},
	"cut short": func(w *world) error {
		_, _ = w.g.Once(w.ctx, golden.Key, inDoubt(takes(0, errWork)), golden.Body, golden.Host)
		return nil
	},
	"running at a host": func(w *world) error {
		_, _ = w.g.Once(w.ctx, golden.Key, takes(0, errWork), golden.Host)
		return nil
	},
	"journal at a host": func(w *world) error {
		_ = w.attempt(golden.Key, failsInAStep, golden.Body, golden.Host)
		return nil
	},
	"journal": func(w *world) error {
		_ = w.attempt(golden.Key, func(ctx context.Context) error {
			_, _ = dedup.Step(ctx, "a", gives("ok", nil))
			_, _ = dedup.Step(ctx, "b", gives(make(chan int), nil))
			_, _ = dedup.Step(ctx, "c", gives(0, errNoFunds))
			return errOf(dedup.Step(ctx, "d", gives(0, errWork)))
		}, golden.Body)
		return nil
	},
	"issued token": func(w *world) error { return errOf(w.g.Issue(w.ctx, golden.Key)) },
	"used token":   func(w *world) error { return w.g.Consume(w.ctx, "ann", w.issue()) },
	"state": func(w *world) error {
		return errors.Join(w.g.Transition(w.ctx, golden.Key, "", "new"), w.g.Transition(w.ctx, golden.Key, "new", "paid"))
	},
}

func (w *world) plant(key, hexValue string) {
	w.Helper()
	must(w, errOf(w.store.Create(w.ctx, key, golden.FromHex(w.T, hexValue), time.Hour)))
}

func TestGoldenRecordsAreRead(t *testing.T) {
	for name, record := range golden.Records {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				w.plant(record.Key, record.Value)
				record.Check(w.T, w.g)
			})
		})
	}
}

func TestGoldenRecordsAreWritten(t *testing.T) {
	wildcards := strings.NewReplacer(" ", "", golden.AnyNonce, ".{32}", golden.AnyStep, ".{16}")
	for name, record := range golden.Records {
		t.Run(name, func(t *testing.T) {
			inWorld(t, func(w *world) {
				must(w, goldenWrites[name](w))
				writes := append(w.net.sent("Create"), w.net.sent("Swap")...)
				last := writes[len(writes)-1]
				if got := hex.EncodeToString(last.value); !regexp.MustCompile("^" + wildcards.Replace(record.Value) + "$").MatchString(got) {
					w.Errorf("wrote %s, want %s", got, record.Value)
				}
				if last.key != record.Key && record.Key != golden.StoredToken { // a token is random
					w.Errorf("wrote to %s, want %s", last.key, record.Key)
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
		must(w, errOf(w.g.Once(w.ctx, golden.Key, func(ctx context.Context) error {
			got, err := dedup.StepKey(ctx, "charge")
			if want := "GSdQegdVR-Mxh5hqoI4bvFxBn_EkN5RF"; got != want {
				t.Errorf("StepKey = %q, want %q", got, want)
			}
			return err
		})))
		w.plant(strings.Replace(golden.StoredLock, "dedup", "0:_shop", 1), golden.Records["lock"].Value)
		w.want(errOf(storetest.New(w, w.store, dedup.WithNamespace("_shop")).Acquire(w.ctx, golden.Key)), dedup.ErrDuplicate)
	})
}

func TestGoldenMarkKey(t *testing.T) {
	inMove(t, func(m *move) {
		// The state "paid" stands in the previous store, and its step has a mark in the new one. So it is outdated.
		must(m, errOf(m.oldNet.Create(m.ctx, golden.StoredState, golden.FromHex(m.T, golden.Records["state"].Value), time.Hour)))
		m.plant("dedup:m:PGXU_9AJetDN8qQoOHNF4g", "01 4d"+golden.AnyNonce+"000000000036ee80")
		must(m, m.g.Transition(m.ctx, golden.Key, "", "new"))
	})
}

func TestUnreadableRecordIsAnErrorAndStays(t *testing.T) {
	for value, cause := range map[string]string{"02 43" + golden.AnyNonce + "0000000007d0": "format version 2", "01": "malformed", "01 43 00": "malformed"} {
		inWorld(t, func(w *world) {
			for _, key := range []string{golden.StoredLock, golden.StoredDo, golden.StoredState, golden.StoredToken} {
				w.plant(key, value)
			}
			calls := keyedCalls(w.ctx, w.g, golden.Key)
			delete(calls, "Issue")
			calls["Consume"] = func() error { return w.g.Consume(w.ctx, golden.Key, golden.Token) }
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
