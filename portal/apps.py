from django.apps import AppConfig, apps
from django.contrib import admin
from django.contrib.admin import apps as admin_apps
from django.utils.module_loading import autodiscover_modules


class PortalConfig(AppConfig):
    default = True
    name = "portal"
    verbose_name = "Access"

    def ready(self) -> None:
        from portal.accounts import auth  # noqa: F401 - connects its signal receivers

        # Each app registers its signal receivers, audit actions, event types, jobs and menu items in these modules.
        autodiscover_modules(
            "signals", "actions", "audit.actions", "events", "jobs", "notifications.delivery", "navigation"
        )


class PortalAdminConfig(admin_apps.AdminConfig):
    default = False
    default_site = "portal.admin.site.PortalAdminSite"

    def ready(self) -> None:
        super().ready()
        admin.site.unregister(apps.get_model("auth", "Group"))  # Roles are the only permissions.
        autodiscover_modules("accounts.admin", "notifications.admin")
