package lease

import (
	"context"
	"sync"
	"time"

	"github.com/dedup/dedup/internal/record"
)

// Terms are what a call asks for when it claims a key.
type Terms struct {
	TTL         time.Duration
	MaxRun      time.Duration // from the lease's start until the work is cancelled
	Fingerprint record.Fingerprint

	// KeepsOverdue has renewal go on after MaxRun, until the work returns.
	KeepsOverdue bool
}

// renewalInterval leaves time for a second attempt if the first is not answered.
func renewalInterval(ttl time.Duration) time.Duration { return ttl / 3 }

// leastUseful is what must be left of a TTL for a win or a renewal to count (invariant 5). With
// less, the work could be cancelled before its next renewal had a chance.
func leastUseful(ttl time.Duration) time.Duration { return ttl / 3 }

// Margin is how long before its lease may expire work is cancelled (invariant 4).
func Margin(ttl time.Duration) time.Duration { return ttl / 10 }

// A Lease is one call's hold on a key. It is safe for concurrent use.
type Lease struct {
	client *Client
	key    string
	owner  record.Nonce
	terms  Terms

	// previous holds the key in the previous store, during a move. The exported methods act on both leases.
	previous *Lease

	// Only Claim and ClaimAll set these.
	start     time.Time // horizons count from here; zero until the first Create is sent
	hasStrays bool

	mu       sync.Mutex
	lastSeen time.Duration // the horizon of the claim that is thought to stand
	furthest time.Duration // the furthest horizon seen; replies can come out of order
	proposed time.Duration // the horizon of a renewal that has had no answer yet, or 0
	over     bool          // released, or known to be lost
	fence    uint64        // 0 until asked for
	keepers  []*Keeper
	upkeep   func(context.Context) // see AfterEachRenewal

	recordHasLeft bool // a bulk record has been sent
}

// Key returns the stored key.
func (l *Lease) Key() string { return l.key }

func (l *Lease) claimUntil(horizon time.Duration) []byte {
	return record.Work{Tag: record.Claim, Owner: l.owner, Horizon: horizon, Fingerprint: l.terms.Fingerprint}.Encode()
}

// standing returns the claim that is thought to stand.
func (l *Lease) standing() []byte { return l.claimUntil(l.lastHorizon()) }

func (l *Lease) lastHorizon() time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.lastSeen
}

// horizonIn returns the horizon of a write that is sent from now on with ttl (invariant 2).
func (l *Lease) horizonIn(ttl time.Duration) time.Duration {
	return time.Since(l.start).Truncate(time.Millisecond) + ttl
}

// safeUntil returns the time before which the key is sure to stay this lease's.
func (l *Lease) safeUntil() time.Time {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.start.Add(l.furthest)
}

func (l *Lease) left() time.Duration { return time.Until(l.safeUntil()) }

// adopt reports whether current is this lease's claim, and takes its horizon if so.
func (l *Lease) adopt(current []byte) bool {
	r, err := record.DecodeWork(current)
	if err != nil || r.Tag != record.Claim || r.Owner != l.owner {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lastSeen, l.furthest = r.Horizon, max(l.furthest, r.Horizon)
	l.proposed = 0
	return true
}

// end marks the lease as over, and returns the keepers to stop.
func (l *Lease) end() []*Keeper {
	l.mu.Lock()
	defer l.mu.Unlock()
	keepers := l.keepers
	l.over, l.keepers = true, nil
	return keepers
}

func (l *Lease) isOver() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.over
}

// Lose ends a lease whose claim is gone from the store, and cancels its work.
func (l *Lease) Lose() {
	for _, k := range l.end() {
		k.lose(ErrLost)
		k.stop()
	}
}

func (l *Lease) lost() error {
	l.Lose()
	return ErrLost
}
