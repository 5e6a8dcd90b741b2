package examples_test

import (
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/dedup/dedup/integration/testserver"
	"github.com/dedup/dedup/internal/storetest"
)

const (
	fewKills        = 12
	maxExtraKills   = 100 // for a run that shows too little
	paymentsPerKill = 5
	calmPayments    = 10 // after the last kill
)

var kills = flag.Int("kills", fewKills, "how often to kill a process of the payments example on Redis and PostgreSQL; "+
	"five payments begin before each kill, and more kills than the default add a short run on each other store")

func TestPaymentsSurviveKills(t *testing.T) {
	testserver.Slow(t)
	binary := build(t, "payments")
	var plain testserver.Options
	for _, store := range []struct {
		name   string
		isMain bool
		start  func(*testing.T) (url string)
	}{
		{"redis", true, func(t *testing.T) string { return "redis://" + testserver.StartRedis(t, plain).Addr }},
		{"postgres", true, func(*testing.T) string { return "" }},
		{"mysql", false, func(t *testing.T) string { return testserver.MySQLAt(testserver.StartMySQL(t, plain).Addr) }},
		{"etcd", false, func(t *testing.T) string { return "etcd://" + testserver.StartEtcd(t, 1, plain).Hosts() }},
		{"zk", false, func(t *testing.T) string { return "zk://" + testserver.StartZooKeeper(t, 1, plain).Hosts() }},
		{"sqlite", false, func(t *testing.T) string { return storetest.SQLiteURL(t) }},
		{"cluster", false, func(t *testing.T) string {
			return "redis+cluster://" + testserver.StartRedisCluster(t, false, plain).Hosts()
		}},
	} {
		if !store.isMain && *kills <= fewKills {
			continue
		}
		t.Run(store.name, func(t *testing.T) {
			r := &killRun{business: newBusiness(t, binary, store.start(t)), byCents: map[int]*story{}, busy: make(chan int)}
			if store.isMain {
				r.run(*kills)
			} else {
				r.run(min(*kills, 20))
			}
			r.check()
		})
	}
}

// A killRun has two processes take payments while they are killed and replaced.
type killRun struct {
	*business
	fleet   [2]atomic.Pointer[process]
	clients sync.WaitGroup
	busy    chan int // gets the number of a process that is calling a partner, if the killer is waiting
	killed  int

	mu      sync.Mutex // also guards what changes in the stories
	byCents map[int]*story
}

// A story is what is planned for one payment, and what its client and the partners have seen of it.
type story struct {
	payment
	isCalm        bool // it began after the last kill
	isToCancel    bool
	mailsToRefuse int
	isMailerDown  bool // so that its cancellation finds a charge to refund

	answer, cancelAnswer, laterStatus response
	chargeRequests, refusedMails      int
}

func (r *killRun) run(minKills int) {
	r.setRelay(r.relaySlowly)
	for i := range r.fleet {
		r.fleet[i].Store(r.start())
	}
	defer r.clients.Wait()
	began := time.Now()
	for r.killed < minKills || (r.killed < minKills+maxExtraKills && !r.hasHitEnough()) {
		for range paymentsPerKill {
			r.begin(false)
		}
		r.killOneAtWork()
	}
	for range calmPayments {
		r.begin(true)
	}
	r.clients.Wait()
	// Each kill of an attempt doubles its task's pause, so the last pause can be as long as all the killing was.
	deadline := time.Now().Add(time.Since(began))
	for len(r.unfinished()) > 0 && time.Now().Before(deadline) {
		time.Sleep(200 * time.Millisecond)
	}
	r.awaitNoneListed()
}

// hasHitEnough reports whether the run has had the two cases without which it would show little.
// The provider never fails, so only a kill has a charge asked for again, and only Resume does that.
func (r *killRun) hasHitEnough() bool {
	all := r.books()
	r.mu.Lock()
	defer r.mu.Unlock()
	hasRepeat, hasRefund := false, false
	for cents, s := range r.byCents {
		hasRepeat = hasRepeat || s.chargeRequests > 1
		hasRefund = hasRefund || slices.ContainsFunc(all[cents].charges, func(c charge) bool { return c.isRefunded })
	}
	return hasRepeat && hasRefund
}

// killOneAtWork kills a process soon after it has called a partner. The delay spreads the kills over all that follows.
func (r *killRun) killOneAtWork() {
	victim := &r.fleet[rand.N(len(r.fleet))]
	select {
	case number := <-r.busy:
		for i := range r.fleet {
			if r.fleet[i].Load().number == number {
				victim = &r.fleet[i]
			}
		}
	case <-time.After(5 * time.Second):
	}
	time.Sleep(rand.N(120 * time.Millisecond))
	victim.Load().kill(r.T)
	r.killed++
	victim.Store(r.start())
}

func (r *killRun) either() *process { return r.fleet[rand.N(len(r.fleet))].Load() }

// begin starts a client, which sends each of its requests once.
func (r *killRun) begin(isCalm bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	n := len(r.byCents)
	s := &story{isCalm: isCalm, isToCancel: n%10 == 0, isMailerDown: n%20 == 0}
	s.payment = payment{fmt.Sprint("customer-", n%2), fmt.Sprint("key-", n/2), goodCard, 1 + n} // Two customers use each key.
	if n%23 == 7 {
		s.card = declinedCard
	}
	if isCalm || n%4 == 1 {
		s.mailsToRefuse = 1
	}
	r.byCents[s.cents] = s

	r.clients.Go(func() {
		time.Sleep(rand.N(20 * time.Millisecond))
		s.answer = r.either().pay(s.payment)
		time.Sleep(rand.N(time.Second))
		s.laterStatus = r.either().status(s.payment)
	})
	if !s.isToCancel {
		return
	}
	r.clients.Go(func() {
		// A third each come about when the payment arrives, while it runs, and while it waits for Resume.
		within := []time.Duration{20 * time.Millisecond, 200 * time.Millisecond, 3 * time.Second}
		time.Sleep(rand.N(within[n/10%len(within)]))
		s.cancelAnswer = r.either().cancel(s.payment)
		r.mu.Lock()
		defer r.mu.Unlock()
		if s.cancelAnswer.code != http.StatusAccepted { // Nothing else may be left to end the payment.
			s.isMailerDown = false
		}
	})
}

// relaySlowly leaves time for a kill on both sides of each effect.
func (r *killRun) relaySlowly(request partnerRequest) int {
	select {
	case r.busy <- request.from:
	default:
	}
	time.Sleep(rand.N(30 * time.Millisecond))
	isRefused := r.note(request)
	if isRefused {
		return http.StatusServiceUnavailable
	}
	status := request.deliver()
	time.Sleep(rand.N(30 * time.Millisecond))
	return status
}

func (r *killRun) note(request partnerRequest) (isRefused bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	s := r.byCents[request.cents]
	switch {
	case request.to == "charges":
		s.chargeRequests++
	case request.to == "mails" && (s.isMailerDown || s.refusedMails < s.mailsToRefuse):
		s.refusedMails++
		return true
	}
	return false
}

func (r *killRun) check() {
	all := r.books()
	r.mu.Lock()
	stories := slices.Collect(maps.Values(r.byCents))
	r.mu.Unlock()
	count := map[string]int{}
	for _, s := range stories {
		end := r.either().status(s.payment)
		e := all[s.cents]
		r.audit(s.payment, end, e)
		if !s.wasToldTheTruth(end) {
			r.Errorf("%+v is %q with %+v, but was answered %q with %+v, then had the status %q, and its cancellation got %q",
				s.payment, end, end.Receipt, s.answer, s.answer.Receipt, s.laterStatus, s.cancelAnswer)
		}
		// A kill inside the mail's step may cost the mail, since the example prefers none to two. A 503 must not.
		if end.Status == "paid" && s.isCalm && e.mails == 0 {
			r.Errorf("%+v has lost its mail after %d refusals and no kill", s.payment, s.refusedMails)
		}
		for what, applies := range s.facts(end, e) {
			if applies {
				count[what]++
			}
		}
	}
	for _, what := range []string{"cut off by a kill and then ended", "paid after a 202", "charges asked for again", "refunded", "mailed after a 503"} {
		if count[what] == 0 {
			r.Errorf("the run shows too little, with 0 %s", what)
		}
	}
	r.Logf("RESULT %d payments through %d kills: %v", len(stories), r.killed, count)
}

func (s *story) facts(end response, e effects) map[string]bool {
	isPaid := end.Status == "paid"
	return map[string]bool{
		"paid":                             isPaid,
		"declined":                         end.Status == "declined",
		"cancelled":                        end.Status == "cancelled",
		"never stored":                     end.code == http.StatusNotFound,
		"refunded":                         end.Status == "cancelled" && len(e.charges) > 0,
		"cancelled too late":               s.isToCancel && isPaid && s.cancelAnswer.code != 0,
		"cut off by a kill and then ended": s.answer.code == 0 && s.chargeRequests > 0 && end.code == http.StatusOK,
		"paid after a 202":                 isPaid && s.answer.code == http.StatusAccepted,
		"charges asked for again":          s.chargeRequests > 1,
		"mailed after a 503":               s.refusedMails > 0 && e.mails > 0,
		"mails left out after a 503":       isPaid && e.mails == 0 && s.refusedMails > 0,
		"mails left out":                   isPaid && e.mails == 0,
	}
}

// wasToldTheTruth reports whether each answer that the client got agrees with how the payment has ended.
func (s *story) wasToldTheTruth(end response) bool {
	hasEnded := end.code == http.StatusOK
	isCancelled := end.Status == "cancelled"
	agrees := func(answer response) bool {
		switch answer.String() {
		case "201 paid", "200 paid", "402 declined", "200 declined", "402 cancelled", "200 cancelled":
			return answer.Status == end.Status && answer.Receipt == end.Receipt
		case "202 pending", "200 pending":
			return hasEnded
		case "409 too late":
			return hasEnded && !isCancelled
		case "404": // only from the status route, after a request that may still have been on its way
			return s.answer.code == 0 || s.answer.code == http.StatusServiceUnavailable
		default:
			return answer.code == 0 || answer.code == http.StatusServiceUnavailable
		}
	}
	return agrees(s.answer) && agrees(s.laterStatus) && agrees(s.cancelAnswer) && (s.isToCancel || !isCancelled)
}
