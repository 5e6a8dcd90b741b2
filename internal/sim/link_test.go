package sim

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/backend/storekit"
)

// longestDelay is beyond every timeout and TTL, so a late message can outlive its call and its lease.
const longestDelay = 6 * time.Second

var errReset = errors.New("connection reset")

// A link carries one Guard's requests to one server, and the replies back.
type link struct {
	*world
	guard  int
	server *server
	wire   *wire
}

// A request is one call of Send.
type request struct {
	ops      []storekit.Op // copies, since a request can outlive its Send
	identity uint64        // the same in every run of a seed, so it has nothing of nonces or tokens
	// A request's fate is a function of the seed, its identity and when it was sent. After
	// Send has dispatched it, only the scheduler's goroutine uses the dice.
	dice    dice
	replies chan []storekit.Op // nil stands for a broken connection
	// freeRenewals is called when a message is lost or late, and when Send returns.
	freeRenewals func()
}

func (l link) newStore() backend.Store {
	if l.guard < l.wrapped {
		return plainStore{l}
	}
	store := &kitStore{link: l}
	store.Store = storekit.New(storekit.Config{
		Send: l.send, Shard: l.awaitTurnToQueue, Outer: store,
		MaxBatch: l.maxBatch, MaxInFlight: l.maxInFlight, HonorsDeadline: l.runsInline,
		PatchFrom: l.guard % 2, // so that Guards which patch every value share records with some that patch none
	})
	return store
}

// A kitStore is built on the kit, as our own stores are.
type kitStore struct {
	*storekit.Store
	link link
}

// awaitTurnToQueue is the kit's Shard hook, which is the last stop before a call joins the queue.
func (l link) awaitTurnToQueue(ctx context.Context, key string) (shard string, err error) {
	// The deadline tells a renewal from the record or release of the same caller.
	deadline, _ := ctx.Deadline()
	identity := mix(mix(l.identifySender(ctx), l.identifyKey(ctx, key)), uint64(deadline.UnixNano()))
	l.awaitTurn(identity)
	if c := callerOf(ctx); c != nil && c.hasFinishedWork.Load() && l.records.await(ctx, l.routeOf(key)) {
		l.awaitTurn(identity)
	}
	return "", ctx.Err()
}

// identifySender knows no caller for a waiter's poll, or for a batch of several calls.
func (l link) identifySender(ctx context.Context) uint64 {
	sender := uint64(l.guard + l.guards*l.server.index)
	if c := callerOf(ctx); c != nil {
		return mix(sender, c.id)
	}
	return sender
}

// identifyKey names a token's random key after the caller that issued it. The keys of marks are
// random too, and all get one name.
func (l link) identifyKey(ctx context.Context, key string) uint64 {
	if isMarkKey(key) {
		return 0
	}
	if !isTokenKey(key) {
		return hashOf(key)
	}
	issuer, _ := l.issuers.LoadOrStore(key, callerOf(ctx))
	return issuer.(*caller).id
}

func (l link) send(ctx context.Context, ops []*storekit.Op) error {
	r := &request{identity: l.identifySender(ctx), replies: make(chan []storekit.Op, 1)}
	for _, op := range ops {
		r.ops = append(r.ops, *op)
		r.identity = mix(mix(mix(r.identity, l.identifyKey(ctx, op.Key)), uint64(op.Kind)), uint64(op.TTL))
	}
	r.dice = newDice(l.seed, r.identity, uint64(l.now()))
	r.freeRenewals = l.records.add(l, r)
	defer r.freeRenewals()
	l.dispatch(r)

	select {
	case answers := <-r.replies:
		if answers == nil {
			return errReset
		}
		for i, op := range ops {
			op.Current, op.Fence, op.Err = answers[i].Current, answers[i].Fence, nil
		}
		return nil
	case <-ctx.Done():
		// The queue's own alarm may ring at this instant, and must always come first.
		l.awaitTurn(r.identity)
		return ctx.Err()
	}
}

// dispatch sends r on its way, and each reply to it back.
func (l link) dispatch(r *request) {
	answer := func(answers []storekit.Op) {
		for _, at := range l.travel(r, l.now()) {
			l.deliver(r, at, answers)
		}
	}
	l.transmit(r, l.awakeAt(l.guard, l.now()), func(leaves time.Duration) {
		for _, at := range l.travel(r, leaves) {
			l.schedule(at, r.identity, func() { l.server.receive(r, answer) })
		}
	})
}

// travel returns when a request or reply that leaves at the given time arrives: never, once or twice.
func (l link) travel(r *request, leaves time.Duration) []time.Duration {
	d := &r.dice
	onTime := leaves + d.duration(l.latency, l.latency*5/4)
	if l.hasCrashed(l.guard, leaves) {
		return nil
	}
	if l.isCut(l.guard, l.server.index, leaves) || l.hasCutKey(r, leaves) {
		l.count(lostMessages)
		return nil
	}
	if leaves < faultsStart || leaves >= faultsEnd {
		return []time.Duration{onTime}
	}
	// Short delays reorder messages, and long ones outlast timeouts. None outlasts the faults.
	delay := d.duration(0, oneOf(d, 100*time.Millisecond, l.ttl, longestDelay))
	late := max(onTime, min(onTime+delay, faultsEnd))
	switch {
	case d.chance(l.lossRate / 2):
		l.count(lostMessages)
		r.freeRenewals()
		if d.chance(0.5) {
			l.deliver(r, onTime, nil) // the others are lost in silence
		}
		return nil
	case d.chance(l.lateRate / 2):
		l.count(lateMessages)
		r.freeRenewals()
		return []time.Duration{late}
	case d.chance(l.doubleRate / 2):
		l.count(doubledMessages)
		return []time.Duration{onTime, late}
	}
	return []time.Duration{onTime}
}

func (l link) hasCutKey(r *request, t time.Duration) bool {
	return slices.ContainsFunc(r.ops, func(op storekit.Op) bool {
		end, found := l.keyCuts.Load(l.routeOf(op.Key))
		return found && t < end.(time.Duration)
	})
}

// deliver hands Send the first reply that reaches it, which may be the answer to a second copy of the request.
func (l link) deliver(r *request, at time.Duration, answers []storekit.Op) {
	l.schedule(l.awakeAt(l.guard, at), r.identity, func() {
		select {
		case r.replies <- answers:
		default:
		}
	})
}

// A plainStore is an outsider's store, which the Guard must wrap in a queue itself.
type plainStore struct{ link link }

func (s plainStore) call(ctx context.Context, op storekit.Op) (current []byte, err error) {
	err = s.link.send(ctx, []*storekit.Op{&op})
	return op.Current, err
}

func (s plainStore) Create(ctx context.Context, key string, value []byte, ttl time.Duration) ([]byte, error) {
	return s.call(ctx, storekit.Op{Kind: storekit.Create, Key: key, Value: value, TTL: ttl})
}

func (s plainStore) Swap(ctx context.Context, key string, old, value []byte, ttl time.Duration) ([]byte, error) {
	return s.call(ctx, storekit.Op{Kind: storekit.Swap, Key: key, Old: old, Value: value, TTL: ttl})
}

func (s plainStore) Delete(ctx context.Context, key string, old []byte) ([]byte, error) {
	return s.call(ctx, storekit.Op{Kind: storekit.Delete, Key: key, Old: old})
}

func (s plainStore) Get(ctx context.Context, key string) ([]byte, error) {
	return s.call(ctx, storekit.Op{Kind: storekit.Get, Key: key})
}

func (s plainStore) Fence(ctx context.Context, key string, old []byte) (uint64, error) {
	op := storekit.Op{Kind: storekit.Fence, Key: key, Old: old}
	err := s.link.send(ctx, []*storekit.Op{&op})
	return op.Fence, err
}

func (plainStore) Close() error { return nil }
