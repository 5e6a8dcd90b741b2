package main

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"net/http"

	"github.com/jackc/pgx/v5"

	"github.com/dedup/dedup"
	"github.com/dedup/dedup/inbox"
	"github.com/dedup/dedup/middleware/deduphttp"
)

type service struct {
	guard    *dedup.Guard
	box      *inbox.Inbox[pgx.Tx]
	partners partnerClient
}

type payment struct {
	Card  string `json:"card"`
	Cents int64  `json:"cents"`
}

type receipt struct {
	Order  int64  `json:"order"`
	Charge string `json:"charge"`
}

// customer believes a header, where a real service would take what it has authenticated.
func customer(r *http.Request) string { return r.Header.Get("Customer") }

func (s *service) route(mux *http.ServeMux) {
	mux.Handle("POST /payments", deduphttp.Idempotency(s.guard, customer, deduphttp.Resumable())(http.HandlerFunc(s.pay)))
	mux.HandleFunc("GET /payments/{key}", s.status)
}

func (s *service) pay(w http.ResponseWriter, r *http.Request) {
	var p payment
	if err := json.NewDecoder(r.Body).Decode(&p); err != nil || p.Card == "" || p.Cents <= 0 {
		http.Error(w, `send {"card": "4242", "cents": 100}`, http.StatusBadRequest)
		return
	}
	paid, err := s.settle(r.Context(), customer(r), p)
	switch declined, isDeclined := dedup.AsFinal(err); {
	case isDeclined:
		http.Error(w, declined.Message, http.StatusPaymentRequired)
	case errors.Is(err, dedup.ErrMismatch): // The Guard has forgotten the key, but the inbox or the provider has not.
		http.Error(w, "that key was used for another payment", http.StatusUnprocessableEntity)
	case err != nil: // A 5xx is not kept, so the client's retry goes on from here.
		log.Print(err)
		http.Error(w, "try again with the same key", http.StatusServiceUnavailable)
	default:
		reply(w, http.StatusCreated, paid)
	}
}

// settle runs from the top in every attempt, and each part that is done gives its earlier result.
func (s *service) settle(ctx context.Context, customer string, p payment) (r receipt, err error) {
	r.Order, err = s.insert(ctx, "order", `INSERT INTO orders (customer, cents) VALUES ($1, $2) RETURNING id`, customer, p.Cents)
	if err != nil {
		return r, err
	}
	r.Charge, err = dedup.Step(ctx, "charge", func(ctx context.Context, step dedup.StepInfo) (string, error) {
		return s.partners.charge(ctx, step.Key, r.Order, p)
	})
	if err != nil {
		return r, err
	}
	_, err = s.insert(ctx, "ledger", `INSERT INTO ledger (order_id, charge, cents) VALUES ($1, $2, $3) RETURNING id`, r.Order, r.Charge, p.Cents)
	if err != nil {
		return r, err
	}
	_, err = dedup.Step(ctx, "publish", func(ctx context.Context, step dedup.StepInfo) (string, error) {
		return s.partners.publish(ctx, step.Key, r.Order)
	})
	if err != nil {
		return r, err
	}
	_, err = dedup.Step(ctx, "mail", func(ctx context.Context, step dedup.StepInfo) (string, error) {
		if step.Interrupted { // The mailer knows no keys, and no mail is better than two.
			return "", nil
		}
		return s.partners.mail(ctx, r.Order)
	})
	return r, err
}

// insert writes a row once for each payment and name, and returns its id.
func (s *service) insert(ctx context.Context, name, statement string, args ...any) (int64, error) {
	key, err := dedup.StepKey(ctx, name)
	if err != nil {
		return 0, err
	}
	row, err := inbox.Do(ctx, s.box, key, func(ctx context.Context, tx pgx.Tx) (id int64, err error) {
		err = tx.QueryRow(ctx, statement, args...).Scan(&id)
		return id, err
	})
	return row.Value, err
}

// status gives the response of a payment that is done, or says how far it has come.
func (s *service) status(w http.ResponseWriter, r *http.Request) {
	switch p, err := deduphttp.Peek(r.Context(), s.guard, customer(r), http.MethodPost, "/payments", r.PathValue("key")); {
	case errors.Is(err, dedup.ErrInvalid):
		http.Error(w, "send a Customer header, and a payment's idempotency key", http.StatusBadRequest)
	case err != nil:
		log.Print(err)
		http.Error(w, "try again", http.StatusServiceUnavailable)
	case p.Status == dedup.StatusAbsent:
		http.NotFound(w, r)
	case p.Status == dedup.StatusDone:
		p.Value.ServeHTTP(w, r)
	default:
		reply(w, http.StatusAccepted, map[string]any{"status": p.Status, "steps": p.Steps})
	}
}

func reply(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(body) // fails only if the client has gone
}
