package call

import (
	"context"

	"github.com/dedup/dedup/internal/record"
)

// A step's key depends on its call's key, and not on the request. An inbox's mark outlives the call's
// record, so a later request with the same key could take an earlier one's work for its own.
// This file tells an inbox which request a key stands for.

// stepKeySize is the length of every key from dedup.StepKey.
const stepKeySize = 32

// AddStepKey notes that the work has been given key for one of its steps.
func (s *Scope) AddStepKey(key string) {
	if s.request() == "" {
		return // There is nothing to bind the key to, so spare the memory.
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.stepKeys == nil {
		s.stepKeys = map[string]bool{}
	}
	s.stepKeys[key] = true
}

// BindingOf returns a fingerprint of the request that key stands for. It is empty unless key
// contains a step key of a call that ctx is part of. It is part of the stored format.
func BindingOf(ctx context.Context, key string) record.Fingerprint {
	return record.FingerprintOf([]byte(requestsIn(ctx, key)))
}

// requestsIn joins the requests of the calls whose step keys are in key, from the innermost outwards.
func requestsIn(ctx context.Context, key string) string {
	var requests string
	for s := enclosing(ctx); s != nil; s = enclosing(s.Context) {
		if s.hasStepKeyIn(key) {
			requests += s.request()
		}
	}
	return requests
}

// request is the call's fingerprint. If the call itself runs under a step key, the request of that step's call follows.
func (s *Scope) request() string {
	return string(s.Fingerprint) + requestsIn(s.Context, s.Key)
}

func (s *Scope) hasStepKeyIn(key string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for end := stepKeySize; end <= len(key); end++ {
		if s.stepKeys[key[end-stepKeySize:end]] {
			return true
		}
	}
	return false
}
