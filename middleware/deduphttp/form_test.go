package deduphttp_test

import (
	"errors"
	"net/http"
	"net/http/httptest"
	"regexp"
	"testing"
	"time"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/internal/storetest"
	"github.com/dedup/dedup/middleware/deduphttp"
)

func onForm(t *testing.T, test func(s *site, form *deduphttp.Form)) {
	onSite(t, func(s *site) {
		form := deduphttp.NewForm(s.g, user, "pay", deduphttp.TokenTTL(time.Hour), s.logger)
		s.protect = form.Protect
		test(s, form)
	})
}

func TestTokenWorksOnceWhereverItIsSent(t *testing.T) {
	onForm(t, func(s *site, form *deduphttp.Form) {
		for _, with := range []func(token string) *http.Request{
			func(token string) *http.Request { return tea("dedup-token", token) },
			func(token string) *http.Request { return post("/pay", "item=tea&dedup_token=+"+token+"%0A") },
			func(token string) *http.Request { return post("/pay", "dedup_token="+token+"&dedup_token="+token) },
			func(token string) *http.Request { return post("/pay", "dedup_token=spent", "Dedup-Token", token) },
			func(token string) *http.Request { return upload("x", "@photo=cat", "dedup_token="+token) },
			func(token string) *http.Request { return parsed(post("/pay", "dedup_token="+token)) },
		} {
			token := s.token(form)
			s.wantHeader(s.want(with(token), "200 run"), deduphttp.TokenHeader, "")
			s.wantHeader(s.want(with(token), "409 used-token"), deduphttp.TokenHeader, "")
		}
	})
}

func TestBadTokens(t *testing.T) {
	onForm(t, func(s *site, form *deduphttp.Form) {
		token, late := s.token(form), s.token(form)
		s.want(tea(), "400 missing-token: Send a token in the header Dedup-Token or the form field dedup_token.")
		s.want(post("/pay", "dedup_token="), "400 missing-token")
		s.want(tea(deduphttp.TokenHeader, "nonsense"), "400 invalid-token")
		s.want(tea(deduphttp.TokenHeader, token, "User", "bob"), "400 invalid-token")
		s.want(tea(deduphttp.TokenHeader, s.token(deduphttp.NewForm(s.g, user, "refund"))), "400 invalid-token")
		s.want(post("/pay", "dedup_token="+token+"&dedup_token="+late), "400 invalid-token: The request has 2 different tokens")
		time.Sleep(59 * time.Minute)
		s.want(tea(deduphttp.TokenHeader, token), "200 run 1")
		time.Sleep(time.Minute)
		s.want(tea(deduphttp.TokenHeader, late), "400 invalid-token")
	})
}

func TestFailedHandlerSpendsTheTokenAndHandsOutTheNext(t *testing.T) {
	onForm(t, func(s *site, form *deduphttp.Form) {
		token := s.token(form)
		s.work = status(http.StatusBadRequest)
		failed := s.want(tea(deduphttp.TokenHeader, token), "400 $")
		s.wantHeader(failed, "Cache-Control", "no-store")
		s.work = nil
		s.want(tea(deduphttp.TokenHeader, token), "409 used-token")
		s.want(tea(deduphttp.TokenHeader, failed.Header.Get(deduphttp.TokenHeader)), "200 run 2")

		w := httptest.NewRecorder()
		s.work = func(http.ResponseWriter, *http.Request) { panic("oops") }
		storetest.PanicOf(func() { s.ServeHTTP(w, tea(deduphttp.TokenHeader, s.token(form))) })
		s.work = nil
		s.want(tea(deduphttp.TokenHeader, w.Header().Get(deduphttp.TokenHeader)), "200 run 4")
	})
}

func TestUnconfirmedTokenSaysSo(t *testing.T) {
	onForm(t, func(s *site, form *deduphttp.Form) {
		token := s.token(form)
		s.store.delay = time.Minute
		s.want(tea(deduphttp.TokenHeader, token), "503 unavailable: The request was not processed, but its token may be spent.")
	})
}

func TestIssuing(t *testing.T) {
	onForm(t, func(s *site, form *deduphttp.Form) {
		w := httptest.NewRecorder()
		form.IssueToken(w, tea())
		if got := describe(w.Result()); got != `200 {"token":"`+w.Header().Get(deduphttp.TokenHeader)+"\"}\n" {
			s.Errorf("IssueToken answers %q", got)
		}
		s.wantHeader(w.Result(), "Cache-Control", "no-store")

		w = httptest.NewRecorder()
		field, err := form.HiddenInput(w, tea())
		must(s, err)
		s.wantHeader(w.Result(), "Cache-Control", "private, no-cache")
		s.want(post("/pay", regexp.MustCompile(`^<input type="hidden" name="(.+)" value="(.+)">$`).ReplaceAllString(string(field), "$1=$2")), "200 run 1")

		w = httptest.NewRecorder()
		form.IssueToken(w, tea("User", ""))
		_, err = form.HiddenInput(w, tea("User", ""))
		if p, ok := errors.AsType[*deduphttp.Problem](err); !ok || p.Status != w.Code || w.Code != http.StatusUnauthorized {
			s.Errorf("for an unknown caller, IssueToken answers %d, and HiddenInput %v", w.Code, err)
		}
		must(s, s.store.Close())
		if _, err := form.HiddenInput(w, tea()); !errors.Is(err, dedup.ErrUnavailable) {
			s.Errorf("in an outage, HiddenInput fails with %v", err)
		}
	})
}
