package deduphttp_test

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/deduphttp"
)

func tea(headers ...string) *http.Request { return post("/pay", "item=tea", headers...) }

func TestLockHoldsForItsWindow(t *testing.T) {
	for window, opts := range map[time.Duration][]deduphttp.LockOption{2 * time.Second: nil, time.Minute: {deduphttp.Window(time.Minute)}} {
		onSite(t, func(s *site) {
			s.protect = deduphttp.Lock(s.g, user, "pay", opts...)
			s.want(tea(), "200 run 1")
			time.Sleep(window - time.Millisecond)
			s.wantHeader(s.want(tea(), "409 duplicate"), "Retry-After", "")
			time.Sleep(time.Millisecond)
			s.want(tea(), "200 run 2")
		})
	}
}

func TestLockHoldsWhileTheHandlerRuns(t *testing.T) {
	onSite(t, func(s *site) {
		s.protect, s.work = deduphttp.Lock(s.g, user, "pay"), takes(time.Minute)
		wait := s.inBackground(tea(), "200 done")
		time.Sleep(59 * time.Second)
		s.want(tea(), "409 duplicate")
		wait()
		time.Sleep(2 * time.Second)
		s.want(tea(), "200 done")
	})
}

func TestLockIsReleasedOnFailure(t *testing.T) {
	for code, then := range map[int]string{200: "409", 303: "409", 399: "409", 400: "200", 422: "200", 500: "200"} {
		onSite(t, func(s *site) {
			s.protect, s.work = deduphttp.Lock(s.g, user, "pay"), status(code)
			s.want(tea(), fmt.Sprint(code))
			s.work = nil
			s.want(tea(), then)
		})
	}
}

func TestPanicPassesThroughAndReleasesOnlyALock(t *testing.T) {
	for mode, retry := range map[string]string{"lock": "200 <nil>", "idempotency": notKept} {
		onSite(t, func(s *site) {
			purchase := modes[mode](s)
			s.work = func(w http.ResponseWriter, _ *http.Request) {
				fmt.Fprint(w, "half")
				panic("oops")
			}
			if got := storetest.PanicOf(func() { s.send(purchase()) }); got != "oops" {
				s.Errorf("panicked with %q", got)
			}
			s.work = func(w http.ResponseWriter, r *http.Request) { fmt.Fprint(w, storetest.ErrOf(dedup.Fence(r.Context()))) }
			s.want(purchase(), retry)
		})
	}
}

func TestLockScope(t *testing.T) {
	onSite(t, func(s *site) {
		s.protect = deduphttp.Lock(s.g, user, "pay", deduphttp.RouteOnly())
		s.want(tea(), "200 run 1")
		s.want(post("/pay?any=query", "item=coffee"), "409")
		s.want(tea("User", "bob"), "200 run 2")
		s.want(post("/refund", "item=tea"), "200 run 3")
		put := tea()
		put.Method = http.MethodPut
		s.want(put, "200 run 4")
		s.protect = deduphttp.Lock(s.g, user, "other", deduphttp.RouteOnly())
		s.want(tea(), "200 run 5")
		s.want(post("/"+strings.Repeat("a", dedup.MaxKey), ""), "414 path-too-long")

		s.protect = deduphttp.Lock(s.g, deduphttp.Everyone, "shared")
		s.want(tea("User", ""), "200 run 6")
		s.want(tea("User", "bob"), "409")
	})
}

func TestOutageWhileTheHandlerRuns(t *testing.T) {
	for want, opts := range map[string][]deduphttp.LockOption{"503 interrupted": nil, "200 done": {deduphttp.FailOpen()}} {
		onSite(t, func(s *site) {
			s.protect, s.work = deduphttp.Lock(s.g, user, "pay", append(opts, s.logger)...), takes(time.Minute)
			defer s.inBackground(tea(), want)()
			must(s, s.store.Close())
		})
	}
}

func TestFailOpen(t *testing.T) {
	onSite(t, func(s *site) {
		s.protect = deduphttp.Lock(s.g, user, "pay", deduphttp.FailOpen(), s.logger)
		s.want(tea(), "200 run 1")
		s.want(tea(), "409 duplicate")
		must(s, s.store.Close())
		s.want(tea(), "200 run 2")
		if !strings.Contains(s.log.String(), "unchecked") {
			s.Errorf("the log has %q", &s.log)
		}
	})
}

func digitsOfPhone(r *http.Request) string {
	return strings.Map(func(c rune) rune {
		if c < '0' || c > '9' {
			return -1
		}
		return c
	}, r.PostFormValue("phone"))
}

func TestLockKeyMakesOtherSpellingsTheSame(t *testing.T) {
	onSite(t, func(s *site) {
		s.protect = deduphttp.Lock(s.g, user, "sms", deduphttp.LockKey(digitsOfPhone), s.logger)
		s.work = func(w http.ResponseWriter, r *http.Request) { _, _ = io.Copy(w, r.Body) }
		s.want(post("/sms", "phone=13800138000"), "200 phone=13800138000$")
		s.want(post("/sms", "phone=138+0013+8000&at=noon"), "409 duplicate")
		s.want(post("/sms?phone=1", "phone=138-0013-8000"), "409 duplicate")
		elsewhere := post("/zh/sms", "phone=13800138000")
		elsewhere.Method = http.MethodPut
		s.want(elsewhere, "409 duplicate")
		s.want(post("/sms", "phone=13800138001"), "200")
		s.want(post("/sms", "phone=13800138000", "User", "bob"), "200")
		s.want(post("/sms", "phone="+strings.Repeat("1", 2*dedup.MaxKey)), "200")
		s.want(post("/sms", "phone=none"), "400 missing-field")

		taken := post("/sms", "phone=13800138002")
		taken.Body = http.NoBody
		s.want(taken, "500 internal")

		// The key is part of the stored format.
		_, err := s.g.Acquire(s.Context(), dedup.Key("http-lock-key", "ann", "sms", "", "a6942f9771d67f34034d2f1926988ed3"))
		if !errors.Is(err, dedup.ErrDuplicate) {
			s.Errorf("the lock has another key: %v", err)
		}
	})
}
