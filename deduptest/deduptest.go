// Package deduptest lets your own tests meet what a Guard meets in production: a store that is
// down, a key that is in flight elsewhere, a lost lease, and a crash at each step.
//
// It needs no server and works under [testing/synctest], which skips the Guard's waits. It shows
// how your code behaves; whether your store keeps its contract is a matter for `dedup check`.
package deduptest

import (
	"context"
	"errors"
	"sync"
	"testing"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/backend/memory"
	"github.com/dedup/dedup/backend/storekit"
	"github.com/dedup/dedup/internal/call"
	"github.com/dedup/dedup/internal/record"
)

var errDown = errors.New("the test has taken the store down")

// A Fixture is a Guard on an empty store in memory, with faults on demand. It is safe for concurrent use.
type Fixture struct {
	// Guard is for the code under test. It logs to the test, and is closed with it.
	Guard *dedup.Guard

	t       testing.TB
	records *memory.Store

	mu      sync.Mutex
	outages int
	held    map[string]bool // by stored key
}

// New returns a Fixture whose Guard has the given options. Under synctest, call it inside the bubble.
func New(t testing.TB, opts ...dedup.Option) *Fixture {
	t.Helper()
	f := &Fixture{t: t, records: memory.New(memory.Options{}), held: map[string]bool{}}
	t.Cleanup(func() { _ = f.records.Close() }) // which cannot fail
	f.Guard = newGuard(t, f.records, f.answer, opts)
	t.Cleanup(func() { _ = f.Guard.Close() }) // likewise
	return f
}

func (f *Fixture) answer(_ context.Context, op *storekit.Op) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.outages > 0 {
		op.Err = errDown
		return
	}
	if f.held[op.Key] && op.Kind == storekit.Create {
		// The other holder takes on the caller's fingerprint, or the caller would get ErrMismatch.
		theirs, _ := record.DecodeWork(op.Value)
		dropClaim(f.records, op.Key)
		f.claim(op.Key, theirs.Fingerprint)
	}
	apply(f.records, op)
}

// claim puts another process's claim on a stored key, and reports whether the key was free.
func (f *Fixture) claim(key string, fingerprint record.Fingerprint) bool {
	value := record.Work{Tag: record.Claim, Owner: record.NewNonce(), Horizon: call.MaxDuration, Fingerprint: fingerprint}.Encode()
	current, _ := f.records.Create(context.Background(), key, value, call.MaxDuration)
	return string(current) == string(value)
}

// TakeStoreDown makes every call of the store fail until bringUp is called. The records stay,
// and go on expiring. The Guard may try for one timeout, 5 s by default, before it gives up.
func (f *Fixture) TakeStoreDown() (bringUp func()) {
	count := func(outages int) {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.outages += outages
	}
	count(1)
	return sync.OnceFunc(func() { count(-1) })
}

// Hold has another process run the key of a Do or Once, so that calls get [dedup.ErrInFlight] whatever
// their fingerprint. With release, that process fails and frees the key. The key must be free at first.
//
// The adapters make their keys with [dedup.Key], from ("http", caller, method, path, idempotency key),
// ("grpc", caller, full method, idempotency key), ("webhook", source, id), ("mq", consumer's name, source, message id)
// and ("watermill", name, handler's name, topic, message id).
func (f *Fixture) Hold(key string) (release func()) {
	f.t.Helper()
	stored := record.PrefixOf(f.Guard.Settings().Namespace).Key(record.KindDo, key)
	f.mu.Lock()
	defer f.mu.Unlock()
	claimed := f.claim(stored, "")
	if !claimed {
		f.t.Errorf("deduptest: the key %q cannot be held, since it is running or done", key)
		return func() {}
	}
	f.held[stored] = true
	return sync.OnceFunc(func() {
		f.mu.Lock()
		defer f.mu.Unlock()
		delete(f.held, stored)
		dropClaim(f.records, stored)
	})
}

// LoseLease takes the key from running work, as a long pause would. ctx is the work's context,
// from Do, Once, a task or KeepAlive, and has ended with the cause [dedup.ErrLeaseLost] when LoseLease returns.
func (f *Fixture) LoseLease(ctx context.Context) {
	f.t.Helper()
	l := call.WorkOf(ctx).Lease
	if l == nil {
		f.t.Error("deduptest: LoseLease needs a context from Do, Once, a task or KeepAlive")
		return
	}
	dropClaim(f.records, l.Key())
	l.Lose()
}
