package main

import (
	"fmt"
	"io"
	"net/http"
	"sync"
)

// declinedCard is the one card that the provider refuses.
const declinedCard = "0000"

// partners stands in for three other companies' services, and shows what they did at GET /partners.
type partners struct {
	mu       sync.Mutex
	chargeOf map[string]keyedCharge // by idempotency key

	Charges, Events, Mails []effect
	Repeats                int // requests for a charge that had been made
}

// A keyedCharge is what the provider remembers of an idempotency key.
type keyedCharge struct{ id, request string }

type effect struct {
	ID, Order string
	Cents     string `json:",omitempty"`
}

func (p *partners) route(mux *http.ServeMux) {
	p.chargeOf = map[string]keyedCharge{}
	for pattern, handle := range map[string]http.HandlerFunc{
		"POST /partners/charges": p.charge,
		"POST /partners/events":  p.publish,
		"POST /partners/mails":   p.mail,
		"GET /partners":          func(w http.ResponseWriter, _ *http.Request) { reply(w, http.StatusOK, p) },
	} {
		mux.HandleFunc(pattern, func(w http.ResponseWriter, r *http.Request) {
			if err := r.ParseForm(); err != nil {
				http.Error(w, err.Error(), http.StatusBadRequest)
				return
			}
			p.mu.Lock()
			defer p.mu.Unlock()
			w.Header().Set("Content-Type", "text/plain")
			handle(w, r)
		})
	}
}

// charge honours keys: the same request gets the first charge again, and another one with that key is refused.
func (p *partners) charge(w http.ResponseWriter, r *http.Request) {
	key, request := r.FormValue("key"), r.Form.Encode()
	charge, isRepeat := p.chargeOf[key]
	switch {
	case isRepeat && charge.request != request:
		w.WriteHeader(http.StatusUnprocessableEntity)
		return
	case isRepeat:
		p.Repeats++
	case r.FormValue("card") == declinedCard:
		w.WriteHeader(http.StatusPaymentRequired)
		return
	default:
		charge = keyedCharge{fmt.Sprint("charge-", len(p.Charges)+1), request}
		p.chargeOf[key] = charge
		p.Charges = append(p.Charges, effect{charge.id, r.FormValue("order"), r.FormValue("cents")})
	}
	_, _ = io.WriteString(w, charge.id) // fails only if the client has gone
}

// publish passes on every copy, as a broker does. Consumers tell copies by their id.
func (p *partners) publish(w http.ResponseWriter, r *http.Request) {
	p.Events = append(p.Events, effect{ID: r.FormValue("id"), Order: r.FormValue("order")})
	fmt.Fprint(w, "offset-", len(p.Events))
}

// mail knows no keys: each request is a mail.
func (p *partners) mail(w http.ResponseWriter, r *http.Request) {
	id := fmt.Sprint("mail-", len(p.Mails)+1)
	p.Mails = append(p.Mails, effect{ID: id, Order: r.FormValue("order")})
	_, _ = io.WriteString(w, id) // fails only if the client has gone
}
