package conformance

import (
	"bytes"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/dedup/dedup/backend"
	"github.com/dedup/dedup/internal/dispatch"
	"github.com/dedup/dedup/internal/patch"
)

// This file checks a store that has set storekit.Config.PatchFrom. No method takes a patch, so the checks use the store's queue, as a Guard does.

var errNoPatches = fmt.Errorf("%w: the store takes no patches", errNotApplicable)

// A patchScript is a script on a record that is large enough for patches.
type patchScript struct {
	*script
	standing patch.Pieces
}

// ifPatched gives a check a piece that makes a value large enough for the store to want a patch.
func ifPatched(check func(ctx context.Context, e *env, padding []byte) error) func(context.Context, *env) error {
	return func(ctx context.Context, e *env) error {
		queue, isNew := dispatch.QueueOf(e.client(0))
		if isNew {
			defer queue.Close()
		}
		for size := 1 << 10; size < backend.MaxValue; size *= 2 {
			if queue.WantsPatch(size) {
				return check(ctx, e, bytes.Repeat([]byte("\x00\r\n\xff"), size/4))
			}
		}
		return errNoPatches
	}
}

// newVersion returns a value with a new head.
func newVersion(body ...[]byte) patch.Pieces { return slices.Concat(patch.Pieces{newValue()}, body) }

func (s *script) startPatched(body ...[]byte) *patchScript {
	first := newVersion(body...)
	s.create("on a free key", first.Join(), first.Join())
	return &patchScript{s, first}
}

// send makes a Swap with a patch, or a Delete if to is nil.
func (s *patchScript) send(when string, from, to patch.Pieces, want []byte) {
	s.expect("a patch "+when, want, func(c backend.Store) ([]byte, error) {
		queue, _ := dispatch.QueueOf(c)
		op := queue.Patch(s.key, from, to)
		if to != nil {
			op.TTL = s.ttl
		}
		now := time.Now()
		deadline := now.Add(time.Minute)
		reply := queue.Do(s.ctx, op, dispatch.Terms{Priority: dispatch.Begun, Asked: now, Due: deadline, Deadline: deadline, TryTimeout: time.Minute})
		return reply.Current, reply.Err
	})
}

// change gives the record a new head and that body.
func (s *patchScript) change(when string, body ...[]byte) {
	next := newVersion(body...)
	s.send(when, s.standing, next, next.Head())
	s.send(when+", sent twice", s.standing, next, next.Head())
	s.get("after a patch "+when, next.Join())
	s.standing = next
}

func checkPatches(ctx context.Context, e *env, padding []byte) error {
	a, b, c, long := newValue(), newValue(), newValue(), slices.Concat(newValue(), newValue())
	s := e.script(ctx).startPatched(padding)
	first := s.standing
	s.change("of only the head", padding)
	s.change("that appends", padding, a, b, c)
	s.change("that replaces the end", padding, a, b, long)
	s.change("that inserts after the head", c, padding, a, b, long)
	s.change("that changes several places", newValue(), padding, long, b, a, c)
	s.change("that removes from the middle", padding, a, c)
	s.change("that removes the end", padding, a)

	last := s.standing
	s.send("that is late", first, newVersion(padding), last.Join())
	s.send("that deletes an earlier value", first, nil, last.Join())
	s.get("after patches with the wrong head", last.Join())
	s.send("that deletes", last, nil, nil)
	s.send("that deletes, sent twice", last, nil, nil)
	s.send("on a free key", last, newVersion(padding, b), nil)
	s.get("after a patch on a free key", nil)
	return s.err
}

func checkPatchRace(ctx context.Context, e *env, padding []byte) error {
	return repeat(raceRounds/4, func() error {
		start := e.script(ctx).startPatched(padding)
		versions := make([]patch.Pieces, racers)
		winner, err := oneWinner(func(i int) (bool, error) {
			versions[i] = newVersion(padding, newValue())
			s := patchScript{script: &script{ctx: ctx, env: e, key: start.key, ttl: start.ttl, calls: i}}
			s.send("in a race", start.standing, versions[i], versions[i].Head())
			return s.err == nil, start.err
		})
		if err != nil {
			return err
		}
		start.get("after a race of patches", versions[winner].Join())
		return start.err
	})
}

// checkPatchTTLs has a value grow and shrink, since a store may write those in different ways.
func checkPatchTTLs(ctx context.Context, e *env, padding []byte) error {
	end := newValue()
	bodies := []patch.Pieces{{padding, end, newValue()}, {padding}}
	return together(2*len(bodies), func(i int) error {
		body, isShortened := bodies[i/2], i%2 == 0
		var s *patchScript
		start := e.script(ctx)
		if isShortened {
			s = start.startPatched(padding, end)
			next := newVersion(body...)
			w := s.timed(shortTTL, func() { s.send("with a shorter TTL", s.standing, next, next.Head()) })
			s.expires("a patch", w)
			return s.err
		}
		w := start.timed(shortTTL, func() { s = start.startPatched(padding, end) })
		s.whileLive(w, func() { s.change("with a longer TTL", body...) })
		s.waitForExpiry(w)
		s.get("after the TTL that a patch has replaced", s.standing.Join())
		return s.err
	})
}

func checkPatchedLists(ctx context.Context, e *env, padding []byte) error {
	if !e.canList() {
		return errNoLister
	}
	s := e.listScript(ctx).startPatched(padding)
	for _, ttl := range []time.Duration{backend.Forever, e.longTTL, backend.Forever} {
		s.ttl = ttl
		s.change("in a list", padding, newValue())
		s.listedIf("after a patch", ttl)
	}
	s.send("that deletes", s.standing, nil, nil)
	s.notListed("after a patch that deletes")
	return s.err
}
