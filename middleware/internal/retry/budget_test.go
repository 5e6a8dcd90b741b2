package retry

import (
	"context"
	"strconv"
	"testing"
	"testing/synctest"
	"time"

	"pgregory.net/rapid"
)

// triesOf makes one call, whose tries end as next says, and returns their number.
func triesOf(p *Policy, host string, next func() Outcome) int {
	call := p.Start(host)
	for tries := 1; ; tries++ {
		isDue, _ := call.AwaitRetry(context.Background(), next(), 0)
		if !isDue {
			return tries
		}
	}
}

func always(outcome Outcome) func() Outcome { return func() Outcome { return outcome } }

func inTurn(outcomes ...Outcome) func() Outcome {
	return func() Outcome {
		next := outcomes[0]
		outcomes = outcomes[1:]
		return next
	}
}

func TestASpentBudgetFailsACallAtOnce(t *testing.T) {
	for _, failure := range []Outcome{Unavailable, Disconnected} {
		synctest.Test(t, func(t *testing.T) {
			p := NewPolicy(DefaultLimit)
			for range 3 {
				triesOf(p, "shop", always(failure))
			}
			began := time.Now()
			if tries := triesOf(p, "shop", always(failure)); tries != 1 || time.Since(began) != 0 {
				t.Errorf("it made %d tries in %v", tries, time.Since(began))
			}
			if tries := triesOf(p, "shop", always(InFlight)); tries < 15 {
				t.Errorf("it asked only %d times for a call in flight", tries)
			}
		})
	}
}

func TestWhatFillsASpentBudget(t *testing.T) {
	succeed := func(calls int, interval time.Duration) func(*Policy) {
		return func(p *Policy) {
			for range calls {
				time.Sleep(interval)
				triesOf(p, "shop", always(Final))
			}
		}
	}
	for name, test := range map[string]struct {
		meanwhile   func(*Policy)
		least, most int
	}{
		"9 minutes":                             {func(*Policy) { time.Sleep(9 * time.Minute) }, 1, 1},
		"10 minutes":                            {func(*Policy) { time.Sleep(10 * time.Minute) }, 17, 21},
		"10 answers":                            {succeed(10, time.Second), 2, 2},
		"20 answers":                            {succeed(20, time.Second), 17, 21},
		"20 answers in a rate limiter's window": {succeed(20, time.Millisecond), 3, 3},
	} {
		synctest.Test(t, func(t *testing.T) {
			p := NewPolicy(DefaultLimit)
			for range 3 {
				triesOf(p, "shop", always(Unavailable))
			}
			test.meanwhile(p)
			if tries := triesOf(p, "shop", always(Unavailable)); tries < test.least || tries > test.most {
				t.Errorf("after %s, a call made %d tries", name, tries)
			}
		})
	}
}

func TestABadNetworkCostsNothingWhileCallsGetThrough(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPolicy(DefaultLimit)
		for call := range 100 {
			tries := triesOf(p, "shop", inTurn(Disconnected, Disconnected, Disconnected, Disconnected, Final))
			if tries != 5 {
				t.Fatalf("call %d gave up after %d tries", call, tries)
			}
		}
	})
}

// One route that is down spends the budget of its host. A call to another may have had its effect, and needs its answer.
func TestRefusalsLeaveRetriesForLostConnections(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPolicy(DefaultLimit)
		for call := range 100 {
			triesOf(p, "shop", always(Unavailable))
			triesOf(p, "shop", always(Unavailable))
			if tries := triesOf(p, "shop", inTurn(Disconnected, Disconnected, Final)); tries != 3 {
				t.Fatalf("call %d gave up after %d tries", call, tries)
			}
		}
	})
}

func TestLostConnectionsOverdrawABudgetByThreeRetriesOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPolicy(DefaultLimit)
		for range 3 {
			triesOf(p, "shop", always(Unavailable))
		}
		for call, want := range []int{4, 1} {
			if tries := triesOf(p, "shop", always(Disconnected)); tries != want {
				t.Errorf("call %d made %d tries, want %d", call, tries, want)
			}
		}
	})
}

func TestCallsTakeTurnsOnlyForAHostThatIsDown(t *testing.T) {
	for name, test := range map[string]struct {
		failure     Outcome
		sinceAnswer time.Duration
		admitted    int
	}{
		"a refusal":                    {Unavailable, 0, 1},
		"a host that has gone silent":  {Disconnected, time.Minute, 1},
		"one cut among many responses": {Disconnected, time.Second, 50},
	} {
		synctest.Test(t, func(t *testing.T) {
			b := newBudgets(DefaultLimit)
			b.record("shop", test.failure, true)
			b.record("shop", Final, true)
			time.Sleep(test.sinceAnswer)
			b.record("shop", test.failure, true)
			admitted := 0
			for range 50 {
				isAdmitted := b.admit("shop", 1)
				if isAdmitted {
					admitted++
				}
			}
			if admitted != test.admitted {
				t.Errorf("after %s, %d of 50 calls may retry at once", name, admitted)
			}
		})
	}
}

func TestAnAnswerEndsTheTurns(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBudgets(DefaultLimit)
		b.record("shop", Unavailable, true)
		for range 10 {
			time.Sleep(maxPause)
			b.admit("shop", 1)
		}
		b.record("shop", Final, false)
		b.record("shop", Unavailable, true)
		for _, turn := range []string{"first", "second"} {
			isAdmitted := b.admit("shop", 1)
			if !isAdmitted {
				t.Errorf("the %s turn of the next outage is late", turn)
			}
			time.Sleep(firstPause)
		}
	})
}

func TestABudgetHoldsNoMoreThanItsReserve(t *testing.T) {
	b := newBudgets(DefaultLimit)
	for range 1000 {
		b.record("shop", Unavailable, true)
	}
	if b.isSpent("shop", minReserve) || !b.isSpent("shop", minReserve+1) {
		t.Errorf("its balance is %d", b.find("shop").balance)
	}
}

// failOnceWhile reports whether a call whose first try is refused makes another. meanwhile runs during its pause.
func failOnceWhile(p *Policy, asked time.Duration, meanwhile func()) bool {
	time.AfterFunc(time.Millisecond, meanwhile)
	call := p.Start("shop")
	isDue, _ := call.AwaitRetry(context.Background(), Unavailable, asked)
	return isDue
}

func TestNoRetryAfterOthersHaveSpentTheBudgetDuringThePause(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPolicy(DefaultLimit)
		isRetried := failOnceWhile(p, 0, func() { p.budgets.charge("shop", minReserve) })
		if isRetried {
			t.Error("it was retried")
		}
	})
}

func TestACallThatMissesItsTurnWaitsOnlyOnceForWhatTheServerAsked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const asked = 40 * time.Second // twice that is over the limit
		p := NewPolicy(DefaultLimit)
		isRetried := failOnceWhile(p, asked, func() {
			time.Sleep(asked - firstPause/2)
			p.budgets.admit("shop", 1)
		})
		if !isRetried {
			t.Error("it gave up")
		}
	})
}

func TestACallThatIsCancelledPaysForItsLostConnections(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPolicy(DefaultLimit)
		ctx, cancel := context.WithCancel(t.Context())
		call := p.Start("shop")
		for range 3 {
			_, _ = call.AwaitRetry(ctx, Disconnected, 0)
		}
		cancel()
		_, _ = call.AwaitRetry(ctx, Disconnected, 0)
		if !p.budgets.isSpent("shop", minReserve-1) {
			t.Error("its retries were free")
		}
	})
}

func TestNoRunOfRefusalsGetsMoreThanTwoTriesACall(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		// The host answers so many tries, refuses so many, and so on in a circle.
		runs := rapid.SliceOfN(rapid.IntRange(1, 40), 2, 6).Draw(t, "runs")
		var outcomes []Outcome
		for i, length := range runs {
			for range length {
				outcomes = append(outcomes, []Outcome{Final, Unavailable}[i%2])
			}
		}
		rapid.SyncTest(t, func(t *rapid.T) {
			const calls = 500
			p, tries := NewPolicy(DefaultLimit), 0
			for range calls {
				time.Sleep(time.Second)
				triesOf(p, "shop", func() Outcome {
					tries++
					return outcomes[tries%len(outcomes)]
				})
			}
			if tries > 2*calls+minReserve {
				t.Fatalf("%d calls made %d tries", calls, tries)
			}
		})
	})
}

func TestOnlySoManyHostsAreRemembered(t *testing.T) {
	p := NewPolicy(0)
	triesOf(p, "healthy", always(Final))
	if len(p.budgets.byHost) != 0 {
		t.Error("a host that never failed takes room")
	}
	for host := range 3 * maxHosts {
		triesOf(p, strconv.Itoa(host), always(Disconnected))
	}
	if got := len(p.budgets.byHost); got != maxHosts {
		t.Errorf("%d hosts are remembered", got)
	}
}
