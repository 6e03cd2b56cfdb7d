import django.contrib.auth.validators
import django.contrib.postgres.fields
import django.core.serializers.json
import django.core.validators
import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models

import portal.clock
import portal.ids


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Service",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                (
                    "name",
                    models.CharField(
                        help_text="Stands in every decision, so it can't be changed later.",
                        max_length=80,
                        unique=True,
                        validators=[
                            django.core.validators.RegexValidator(
                                "\\A[A-Za-z0-9][A-Za-z0-9_.-]*\\Z",
                                "Start with a letter or digit, and use only those, dots, hyphens and underscores.",
                            )
                        ],
                    ),
                ),
                ("description", models.CharField(blank=True, max_length=500)),
                (
                    "is_active",
                    models.BooleanField(
                        default=True,
                        help_text="Unticking stops this service's keys at once. Its history stays.",
                        verbose_name="active",
                    ),
                ),
                (
                    "figures_per_minute",
                    models.PositiveIntegerField(
                        blank=True,
                        help_text="Past this, the service gets 429 until the next minute. Blank means the portal's default.",
                        null=True,
                        validators=[django.core.validators.MinValueValidator(1)],
                    ),
                ),
                ("created_at", models.DateTimeField(default=portal.clock.now, editable=False)),
            ],
            options={
                "ordering": ["name"],
            },
        ),
        migrations.CreateModel(
            name="Unsealed",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("table", models.TextField()),
                ("ids", django.contrib.postgres.fields.ArrayField(base_field=models.UUIDField(), size=None)),
                ("queued_at", models.DateTimeField()),
            ],
        ),
        migrations.CreateModel(
            name="Person",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("password", models.CharField(max_length=128, verbose_name="password")),
                ("last_login", models.DateTimeField(blank=True, null=True, verbose_name="last login")),
                (
                    "username",
                    models.CharField(
                        max_length=150,
                        unique=True,
                        validators=[django.contrib.auth.validators.UnicodeUsernameValidator()],
                        verbose_name="name",
                    ),
                ),
                (
                    "roles",
                    django.contrib.postgres.fields.ArrayField(
                        base_field=models.CharField(
                            choices=[("maintainer", "Maintainer"), ("auditor", "Auditor"), ("admin", "Admin")],
                            max_length=20,
                        ),
                        size=None,
                    ),
                ),
                (
                    "is_active",
                    models.BooleanField(
                        default=True,
                        help_text="Unticking ends their sessions at once, and stops their keys until you tick it again.",
                        verbose_name="active",
                    ),
                ),
                ("has_been_reviewer", models.BooleanField(default=False, editable=False)),
                ("deactivations", models.PositiveIntegerField(default=0, editable=False)),
                ("created_at", models.DateTimeField(default=portal.clock.now, editable=False)),
            ],
            options={
                "verbose_name_plural": "people",
                "ordering": ["username"],
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(
                            ("has_been_reviewer", True),
                            models.Q(("roles__overlap", ["admin", "maintainer"]), _negated=True),
                            _connector="OR",
                        ),
                        name="reviewers_are_remembered",
                    )
                ],
            },
        ),
        migrations.CreateModel(
            name="AuditEvent",
            fields=[
                (
                    "id",
                    models.UUIDField(default=portal.ids.generate_id, editable=False, primary_key=True, serialize=False),
                ),
                ("at", models.DateTimeField(default=portal.clock.now)),
                ("actor", models.TextField()),
                (
                    "action",
                    models.TextField(
                        choices=[
                            ("session.signed_in", "Signed in"),
                            ("session.sign_in_failed", "Failed to sign in"),
                            ("session.locked_out", "Was locked out"),
                            ("session.signed_out", "Signed out"),
                            ("person.created", "Added a person"),
                            ("person.updated", "Changed a person's roles or state"),
                            ("person.password_changed", "Changed a password"),
                            ("service.created", "Added a service"),
                            ("service.updated", "Changed a service"),
                            ("service.throttled", "Reached its rate limit"),
                            ("key.issued", "Issued a key"),
                            ("key.revoked", "Revoked a key"),
                            ("change.proposed", "Proposed a change"),
                            ("change.edited", "Edited a change"),
                            ("change.approved", "Approved a change"),
                            ("change.declined", "Declined a change"),
                            ("change.withdrawn", "Withdrew a change"),
                            ("revision.published", "Published a revision"),
                            ("submission.payload_downloaded", "Downloaded a payload"),
                            ("list.exported", "Exported a list"),
                        ]
                    ),
                ),
                ("target", models.TextField()),
                ("details", models.JSONField(default=dict, encoder=django.core.serializers.json.DjangoJSONEncoder)),
            ],
            options={
                "indexes": [
                    models.Index(fields=["actor", "id"], name="audit_by_actor"),
                    models.Index(fields=["action", "id"], name="audit_by_action"),
                    models.Index(fields=["target", "id"], name="audit_by_target"),
                ],
            },
        ),
        migrations.CreateModel(
            name="Key",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("digest", models.BinaryField(unique=True)),
                ("prefix", models.CharField(editable=False, max_length=12)),
                ("note", models.CharField(blank=True, help_text="Where this key is used.", max_length=200)),
                ("created_at", models.DateTimeField(default=portal.clock.now, editable=False)),
                ("expires_at", models.DateTimeField(blank=True, null=True)),
                ("revoked_at", models.DateTimeField(editable=False, null=True)),
                (
                    "person",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="keys",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "service",
                    models.ForeignKey(
                        blank=True,
                        null=True,
                        on_delete=django.db.models.deletion.PROTECT,
                        related_name="keys",
                        to="portal.service",
                    ),
                ),
            ],
            options={
                "ordering": ["-id"],
                "constraints": [
                    models.CheckConstraint(
                        condition=models.Q(("service__isnull", True), ("person__isnull", True), _connector="XOR"),
                        name="key_has_one_owner",
                        violation_error_message="Choose a service or a person, not both.",
                    )
                ],
            },
        ),
    ]
