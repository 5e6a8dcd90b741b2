//go:build unix

package main

import (
	"syscall"
	"testing"
	"testing/synctest"
	"time"
)

// The key is freed when stopAll returns. The process here stands for another user's, as under sudo.
func TestStopWaitsForAProcessThatItCannotKill(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const grace, life = 2 * time.Second, 90 * time.Minute
		start := time.Now()
		var warnings []time.Duration
		stopAll(func(syscall.Signal) bool { return time.Since(start) < life }, grace, func() { warnings = append(warnings, time.Since(start)) })
		if waited := time.Since(start); waited < life || waited > life+killPatience {
			t.Errorf("it returned after %v, and the process ended after %v", waited, life)
		}
		if len(warnings) != 1 || warnings[0].Truncate(time.Second) != grace+killPatience {
			t.Errorf("it warned after %v", warnings)
		}
	})
}
