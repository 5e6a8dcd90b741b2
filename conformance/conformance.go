// Package conformance tests whether a [backend.Store] keeps its contract, and
// whether a Guard on it has exactly one winner for each lock, token, Do, key of a batch,
// step and transition. A store that is a [backend.Lister] is tested as one too, and with tasks.
//
// It tests a store that is healthy. It cannot show what a store does in a
// failover or that a long TTL is kept in full, and a race that it did not provoke
// may still exist.
//
// The suite writes only under a random key prefix of its own, and its records are
// deleted or expire within minutes, unless it is interrupted, so it can run against a server that is in
// use. It makes about 14,000 calls, and 7,000 more on a Lister, with up to 64 at a time. No check can be switched off.
package conformance

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup/backend"
)

// Config describes the store to test.
type Config struct {
	// Open returns a new client. All clients share their storage and nothing
	// else, as if each were in a process of its own. The suite closes them.
	Open func(ctx context.Context) (backend.Store, error)

	// Slack is the longest that a record may outlive its TTL.
	Slack time.Duration

	// Progress, if set, is called after each check that applies to the store.
	Progress func(Result)
}

// A Result is the outcome of one check.
type Result struct {
	Name     string
	Err      error // nil if it passed
	Duration time.Duration
}

// Run runs each check as a subtest of t.
func Run(t *testing.T, config Config) {
	t.Helper()
	s, err := newSuite(config)
	if err != nil {
		t.Fatal(err)
	}
	for _, c := range checks {
		t.Run(c.name, func(t *testing.T) {
			err := s.run(t.Context(), c)
			if errors.Is(err, errNotApplicable) {
				t.Skip(err)
			}
			if err != nil {
				t.Error(err)
			}
		})
	}
}

// Check runs the suite without a test, and returns all failures, joined.
func Check(ctx context.Context, config Config) error { return runChecks(ctx, config, checks) }

func runChecks(ctx context.Context, config Config, checks []check) error {
	s, err := newSuite(config)
	if err != nil {
		return err
	}
	var failures []error
	for _, c := range checks {
		if err := ctx.Err(); err != nil {
			return errors.Join(append(failures, err)...)
		}
		err := s.run(ctx, c)
		if err != nil && !errors.Is(err, errNotApplicable) {
			failures = append(failures, fmt.Errorf("%s: %w", c.name, err))
		}
	}
	return errors.Join(failures...)
}

type check struct {
	name string
	run  func(context.Context, *env) error
}

var checks = []check{
	{"store/create", checkCreate},
	{"store/swap", checkSwap},
	{"store/delete", checkDelete},
	{"store/stale_owner", checkStaleOwner},
	{"store/repeated_calls", checkRepeatedCalls},
	{"store/keys", checkKeys},
	{"store/values", checkValues},
	{"store/fence", checkFence},
	{"store/contexts", checkContexts},
	{"store/close", checkClose},
	{"store/expiry", checkExpiry},
	{"store/long_ttls", checkLongTTLs},
	{"store/fresh_reads", checkFreshReads},
	{"store/create_race", checkCreateRace},
	{"store/swap_race", checkSwapRace},
	{"store/delete_race", checkDeleteRace},
	{"store/expired_race", checkExpiredRace},
	{"store/fence_race", checkFenceRace},
	{"store/linearizable", checkLinearizable},
	{"list/records", ifLister(checkListedRecords)},
	{"list/membership", ifLister(checkMembership)},
	{"list/names", ifLister(checkListNames)},
	{"list/pages", ifLister(checkPages)},
	{"list/races", ifLister(checkListRaces)},
	{"patch/values", ifPatched(checkPatches)},
	{"patch/race", ifPatched(checkPatchRace)},
	{"patch/ttls", ifPatched(checkPatchTTLs)},
	{"patch/lists", ifPatched(checkPatchedLists)},
	{"guard/lock", checkLock},
	{"guard/token", checkToken},
	{"guard/do", checkDo},
	{"guard/takeover", checkTakeover},
	{"guard/batch", checkBatch},
	{"guard/steps", checkSteps},
	{"guard/stale_steps", checkStaleSteps},
	{"guard/transition", checkTransition},
	{"guard/leases", checkLeases},
	{"guard/task", ifLister(checkTask)},
}

// errNotApplicable means that a check is for something that a store need not have, and this one lacks.
var errNotApplicable = errors.New("the check does not apply")

// errStalled means that this machine or the store paused for so long that a
// check which depends on time could tell nothing. The check is run again.
var errStalled = errors.New("the store answered too slowly for this check to tell anything")

const stalledRuns = 3

type suite struct {
	Config
	prefix string
	runs   int
}

func newSuite(config Config) (*suite, error) {
	if config.Open == nil || config.Slack < 0 {
		return nil, fmt.Errorf("%w: conformance.Config needs Open, and a Slack that is not negative", backend.ErrInvalid)
	}
	return &suite{Config: config, prefix: "conformance-" + strings.ToLower(rand.Text()[:16])}, nil
}

func (s *suite) run(ctx context.Context, c check) error {
	start := time.Now()
	err := errStalled
	for i := 0; i < stalledRuns && errors.Is(err, errStalled); i++ {
		err = s.runWatched(ctx, c)
	}
	if s.Progress != nil && !errors.Is(err, errNotApplicable) {
		s.Progress(Result{Name: c.name, Err: err, Duration: time.Since(start)})
	}
	return err
}

// runWatched gives up on a check that hangs, even if the store ignores its context.
func (s *suite) runWatched(ctx context.Context, c check) error {
	limit := 2*time.Minute + 2*s.Slack
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("the check did not end within %v", limit))
	defer cancel()
	s.runs++
	e := &env{config: s.Config, namespace: fmt.Sprintf("%s.%d", s.prefix, s.runs), longTTL: limit + time.Minute}
	done := make(chan error, 1)
	go func() { done <- recovered(func() error { return e.run(ctx, c) }) }()
	select {
	case err := <-done:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}
